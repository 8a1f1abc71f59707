"""The output folder: what may be replaced in it, where a killed run resumes, and how a model enters it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from maxpoolbert.console import is_first_process
from maxpoolbert.errors import UserError, disk_faults_explained
from maxpoolbert.files import ARRIVING_MODEL, flush_to_disk, staging_folder, whole_model_in, written_whole
from maxpoolbert.training.resuming import is_whole, refuse_a_download

RESULTS_FILE, REPORT_FILE, PREDICTIONS_FILE = "all_results.json", "report.html", "predictions.csv"
ADAPTER_FOLDER = "adapter"
# Not `config.json`: transformers applies an adapter that lies beside a config, even to weights that have it merged in.
ADAPTER_RECORD = "maxpoolbert_adapter.json"
# A run that only scores has no learning curves, so it leaves the training run's report alone.
SCORING_REPORT_FILE = "eval_report.html"
_RUN_FILES = (RESULTS_FILE, REPORT_FILE, SCORING_REPORT_FILE, PREDICTIONS_FILE)
# Present from a run's first step until its model is saved. It holds a hash of the run's flags and data.
_UNFINISHED = ".unfinished_run"
_MODEL_FILE = re.compile(
    r"""config\.json | README\.md | (configuration|kernels|layout|loading|modeling|packing|windows)_maxpoolbert\.py
    | model(-\d+-of-\d+)?\.safetensors(\.index\.json)?
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json | (vocab|merges)\.txt | bpe\.codes
    | (spiece|spm|sentencepiece|sentencepiece\.bpe|tokenizer)\.model
    | (adapter/)?(adapter_config\.json|adapter_model\.safetensors) | adapter/maxpoolbert_adapter\.json""",
    re.VERBOSE,
)


def is_model_file(relative_path: str) -> bool:
    """Whether a file is part of a model. Nothing else is pushed, or removed when a model is replaced."""
    return _MODEL_FILE.fullmatch(relative_path) is not None


def model_files(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("adapter/*")])
    return sorted(filter(is_model_file, names))


class OutputFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        nearest = next(folder for folder in (self.path, *self.path.resolve().parents) if folder.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file. Set --output_dir to a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} is read-only. Choose another --output_dir, or change its permissions.")
        self._seen = self._last_changes()
        if whole_model_in(self.path) != self.path and is_first_process():
            with self.locked():  # A killed run's last step.
                self._move_in()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def checkpoint_to_resume(self, fingerprint: str, *, asked: str | bool | None, may_discard: bool) -> str | None:
        """The checkpoint that the user names, or the last one of a killed run with the same flags and data."""
        checkpoint = self._choose_checkpoint(fingerprint, asked, may_discard)
        if checkpoint:
            refuse_a_download(Path(checkpoint))
        return checkpoint

    def _choose_checkpoint(self, fingerprint: str, asked: str | bool | None, may_discard: bool) -> str | None:
        if str(asked).lower() == "true":
            if last := self._last_whole_checkpoint():
                return last
            raise UserError(f"{self.path} holds no checkpoint. Leave out --resume_from_checkpoint.")
        if asked and str(asked).lower() != "false":
            if is_whole(Path(str(asked))):
                return str(asked)
            raise UserError(f"{asked} is not a whole checkpoint. Check --resume_from_checkpoint.")
        if self._has(_UNFINISHED) and (self.path / _UNFINISHED).read_text() == fingerprint:
            return self._last_whole_checkpoint() if asked is None else None
        if self.checkpoints() and not may_discard:
            raise UserError(
                f"{self.path} holds checkpoints of a run with other flags or data. "
                "Repeat that run's command to resume it, or add --overwrite_output_dir."
            )
        return None

    def _last_whole_checkpoint(self) -> str | None:
        return next((str(path) for path in reversed(self.checkpoints()) if is_whole(path)), None)

    def refuse_to_replace_a_model(self) -> None:
        at_risk = [*model_files(self.path), *(name for name in (REPORT_FILE, PREDICTIONS_FILE) if self._has(name))]
        # A model's config enters the folder last, so without one these files are a killed run's own.
        if self._has("config.json") or (at_risk and not self._has(_UNFINISHED)):
            raise self._occupied("a model" if self._has("config.json") else at_risk[0])

    def refuse_to_mix_results(self, model: str) -> None:
        """For a run that only scores or predicts. It may write into the model's own folder."""
        at_risk = [name for name in ("config.json", PREDICTIONS_FILE) if self._has(name)]
        if at_risk and not self.is_at(model):
            raise self._occupied("another model" if self._has("config.json") else at_risk[0])

    def is_at(self, path: str) -> bool:
        return Path(path).resolve() == self.path.resolve()

    def _occupied(self, what: str) -> UserError:
        return UserError(
            f"{self.path} already holds {what}. Choose another --output_dir, or add --overwrite_output_dir."
        )

    def _has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _last_changes(self) -> list[int]:
        """Every run that trains changes one of these."""
        return [
            (self.path / name).stat().st_mtime_ns if self._has(name) else 0 for name in ("config.json", _UNFINISHED)
        ]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """All writing happens in this block."""
        with disk_faults_explained(f"Cannot write to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock").acquire(blocking=False)
            except Timeout:
                raise UserError(
                    f"Another run is using {self.path}. Wait for it, or choose another --output_dir."
                ) from None
            with lock:
                if self._last_changes() != self._seen:  # What may be replaced was decided before the lock.
                    raise UserError(f"Another run changed {self.path} while this one started. Repeat the command.")
                try:
                    yield
                finally:
                    self._seen = self._last_changes()

    def begin(self, fingerprint: str, *, resumes: bool) -> None:
        for leftover in [*self.path.glob(".partial-*"), *self.path.glob(ARRIVING_MODEL)]:
            shutil.rmtree(leftover)
        if not resumes:
            self.remove_checkpoints()
        with written_whole(self.path / _UNFINISHED) as marker:
            marker.write_text(fingerprint)

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """A folder to save into. At every moment, the earlier model or the new one is whole on the disk."""
        with staging_folder(self.path) as scratch:
            staged = scratch / "model"
            staged.mkdir()
            yield staged
            for file in filter(Path.is_file, staged.rglob("*")):
                flush_to_disk(file)
            staged.rename(self.path / ARRIVING_MODEL)
        try:
            self._move_in()
        except KeyboardInterrupt:
            self._move_in()
            raise

    def _move_in(self) -> None:
        """Links the arriving model's files into place, so that it stays whole and this can start over."""
        arriving = whole_model_in(self.path)
        if arriving == self.path:
            return
        files = [path for path in arriving.rglob("*") if path.is_file()]
        targets = {self.path / file.relative_to(arriving): file for file in files}
        # In a cloned repository, a link could lead these writes anywhere.
        for link in filter(Path.is_symlink, [arriving, *(target.parent for target in targets)]):
            if link != self.path:
                raise UserError(f"{link} is a link. Remove it, and repeat the command.")
        for path in [*(self.path / name for name in ["config.json", *model_files(self.path), *_RUN_FILES]), *targets]:
            path.unlink(missing_ok=True)
        for target in sorted(targets, key=lambda path: path.name == "config.json"):
            target.parent.mkdir(exist_ok=True)
            try:
                target.hardlink_to(targets[target])
            except OSError:  # Some file systems have no links.
                targets[target].copy(target)
        (self.path / _UNFINISHED).unlink(missing_ok=True)
        (arriving / "config.json").unlink()
        shutil.rmtree(arriving)

    def remove_checkpoints(self) -> None:
        for checkpoint in self.checkpoints():
            (checkpoint / "trainer_state.json").unlink(missing_ok=True)  # What a kill leaves must not look whole.
            shutil.rmtree(checkpoint)
