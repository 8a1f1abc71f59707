"""Real processes: the product's own, and a downloader's that cannot import the package."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import forking

ROOT = Path(__file__).parents[1]
RUN_GLUE = ROOT / "run_glue.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1", "--nproc_per_node", "2"]
_ABSENT = [
    *(path.stem for path in ROOT.glob("*_maxpoolbert.py")),
    *("maxpoolbert", "peft", "datasets", "evaluate", "sklearn", "scipy", "pandas"),
]


def python(*arguments, environment=None, check=True, fresh=None, **options):
    """Runs Python to its end: by a fork where that comes to the same, or with `fresh` as a new interpreter.

    Code given by `-c` is fresh unless told otherwise, because it often looks at what has been imported.
    """
    words, environment = [*map(str, arguments)], os.environ | (environment or {})
    if fresh is None:
        fresh = words[0].startswith("-") and words[0] != "-m"
    if fresh or options.keys() - {"cwd", "timeout"} or not forking.can_fork(environment):
        result = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, **options)
    else:
        result = forking.run(words, env=environment, **options)
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def flags(**values):
    return [str(word) for name, value in values.items() for word in (f"--{name}", value)]


def as_downloader(code, *, environment=None, **values):
    """Runs `code` with `values` as its globals and an empty cache. Returns its `result`, and its standard error."""
    script = [
        f"import json, sys; absent = {_ABSENT!r}",
        "sys.modules.update(dict.fromkeys(absent + [name for name in sys.modules if name.split('.')[0] in absent]))",
        f"globals().update(json.loads({json.dumps(values, default=str)!r}))",
        textwrap.dedent(code),
        "print(json.dumps(result))",
    ]
    with tempfile.TemporaryDirectory() as home:
        caches = {"HF_HOME": home, "HF_MODULES_CACHE": f"{home}/modules", "HF_HUB_CACHE": f"{home}/hub"}
        finished = python("-c", "\n".join(script), environment=(environment or {}) | caches, cwd=home, fresh=False)
    return json.loads(finished.stdout.splitlines()[-1]), finished.stderr
