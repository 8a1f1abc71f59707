"""Writes that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A model waits here, whole, while its files replace the earlier model's. Only a kill leaves this folder behind.
ARRIVING_MODEL = ".arriving_model"


def whole_model_in(folder: Path) -> Path:
    """`folder`, unless its model was being replaced when the run was killed."""
    return folder / ARRIVING_MODEL if (folder / ARRIVING_MODEL / "config.json").is_file() else folder


def flush_to_disk(file: Path) -> None:
    """Without it, a power cut can keep a rename and lose the content, and a network disk reports no space late."""
    with file.open("r+b") as stream:
        os.fsync(stream)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A scratch folder inside `parent`, so that moving its contents into `parent` is a rename."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as folder:
        yield Path(folder)


@contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` only if the block ends without an error."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # A pipe or device such as /dev/null must not be renamed over.
        yield target
        return
    with staging_folder(target.parent) as folder:
        yield folder / target.name
        flush_to_disk(folder / target.name)
        if target.exists():
            (folder / target.name).chmod(target.stat().st_mode)
        (folder / target.name).replace(target)
