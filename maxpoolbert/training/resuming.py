"""Whether one of Trainer's checkpoints can be resumed from, and may be."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from maxpoolbert.errors import UserError


def has_whole_weights(folder: Path) -> bool:
    """safetensors compares a file's size with its header, and reads no tensor for that."""
    try:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "numpy"):
                pass
    except OSError, SafetensorError:
        return False
    return True


def is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last. A power cut or a broken copy can still leave an earlier file short."""
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
    except OSError, ValueError:
        return False
    archives = [*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")]
    return "global_step" in state and has_whole_weights(checkpoint) and all(map(zipfile.is_zipfile, archives))


def refuse_a_download(checkpoint: Path) -> None:
    """Trainer unpickles a checkpoint's optimizer, schedule and random state."""
    if _is_downloaded(checkpoint.resolve()):
        raise UserError(
            f"{checkpoint} is part of a downloaded repository, and resuming would load its pickles, which can run "
            "code. Start from the repository's weights with --model_name_or_path or, if the checkpoint is your own, "
            "copy it out of the repository."
        )


def _is_downloaded(checkpoint: Path) -> bool:
    """By the traces of the Hub's cache, of `hf download --local-dir` and of `git clone`."""
    folders = [checkpoint, *checkpoint.parents]
    if any(
        (folder.name == "snapshots" and "--" in folder.parent.name)
        or (folder / ".cache/huggingface/download" / checkpoint.relative_to(folder)).is_dir()
        for folder in folders
    ):
        return True
    if not (shutil.which("git") and any((folder / ".git").exists() for folder in folders)):
        return False
    return bool(subprocess.run(["git", "ls-files"], cwd=checkpoint, capture_output=True, check=False).stdout)
