"""Starts Python programs by a fork from a server that has imported torch, which saves most of a process's start.

The server imports nothing of ours or of Hugging Face's, so those load as in any new process, with its environment.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "sklearn.metrics", "pandas", "matplotlib"])
_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "CUDA_", "TORCH_", "LD_", "LANG", "LC_", "HOME", "TMPDIR", "MPL")
_SERVER_ENVIRONMENT = dict(os.environ)
# A child would inherit what tests add later, such as transformers' cache of remote code, which would hide its own.
_IMPORT_PATH = [entry for entry in sys.path if entry != str(Path(__file__).parent)]


def can_fork(environment):
    """False if a variable has changed that Python or a library in the server has already read."""
    changed = {*environment.items()} ^ {*_SERVER_ENVIRONMENT.items()}
    return not any(name.startswith(_READ_AT_START) for name, _ in changed)


def run(arguments, *, env, cwd=None, timeout=None):
    """`subprocess.run` with captured text, for the arguments of `python script`, `python -m` or `python -c`."""
    with tempfile.NamedTemporaryFile("w+") as output, tempfile.NamedTemporaryFile("w+") as errors:
        setting = (env, _IMPORT_PATH, cwd or Path.cwd(), output.name, errors.name)
        process = _CONTEXT.Process(target=_become, args=(arguments, *setting))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, output.read(), errors.read())


def _become(arguments, environment, import_path, folder, *streams):
    gc.freeze()  # A collection would visit, and so copy, all of the server's memory.
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    kind = arguments[0]
    sys.path[:] = [str(Path.cwd() if kind in ("-m", "-c") else Path(kind).resolve().parent), *import_path]
    if kind == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif kind == "-c":
        sys.argv = [kind, *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(kind, run_name="__main__")
