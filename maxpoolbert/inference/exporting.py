"""Writes a checkpoint as a folder that runs with onnxruntime and tokenizers alone."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxpoolbert.errors import UserError
from maxpoolbert.files import flush_to_disk, staging_folder
from maxpoolbert.inference import exported
from maxpoolbert.inference.loading import ModelSource, load_classifier
from maxpoolbert.tokens import NO_LENGTH_LIMIT


@dataclass(frozen=True)
class ExportResult:
    """Where the export is, and how it compared with the checkpoint on sample texts. `str()` gives a summary."""

    folder: Path
    int8: bool
    size_bytes: int
    texts_compared: int
    largest_difference: float  # In a probability, or in a regression's value.
    agreement: float | None  # The share of texts with the same prediction. None for a regression.

    def __str__(self) -> str:
        same = "" if self.agreement is None else f", and {self.agreement:.1%} of predictions are the same"
        return (
            f"Wrote {self.folder} ({'int8' if self.int8 else 'float32'}, {self.size_bytes / 1e6:.1f} MB). "
            f"On {self.texts_compared} sample texts, its scores are within {self.largest_difference:.2g} of the "
            f"checkpoint's{same}."
        )


def export(model: ModelSource, output: str | os.PathLike[str], *, int8: bool = False) -> ExportResult:
    """Exports a checkpoint's folder or Hub id to `output`, which appears only if it agrees with the checkpoint."""
    exported.require_packages("onnx", "onnxruntime", "onnxscript")
    if exported.is_export(Path(model)):
        raise UserError(f"{model} is already an export. Name the checkpoint that it came from.")
    target = Path(output).resolve()
    try:
        _check_replaceable(target, output)
        with staging_folder(target.parent) as staging:
            comparison = _write(load_classifier(model), staging / "new", int8=int8)
            _check_replaceable(target, output)  # Files may have arrived in the meantime.
            _swap(staging / "new", target, staging / "old")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror or error}. Choose another --output.") from error
    return ExportResult(Path(output), int8, sum(file.stat().st_size for file in target.iterdir()), *comparison)


def _swap(new: Path, target: Path, aside: Path) -> None:
    for file in new.iterdir():
        flush_to_disk(file)
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    finally:  # After Ctrl-C between the renames, both exports would go with the staging folder.
        if aside.exists() and not target.exists():
            aside.rename(target)


def _check_replaceable(target: Path, output: str | os.PathLike[str]) -> None:
    names = {file.name for file in target.iterdir()} if target.exists() else set()
    if names and not (exported.is_export(target) and names <= exported.FILES):
        raise UserError(f"{output} holds files that are not an earlier export. Choose a new folder with --output.")


def _write(original: Any, folder: Path, *, int8: bool) -> tuple[int, float, float | None]:
    from maxpoolbert.inference.quantizing import quantize
    from maxpoolbert.inference.tracing import remove_metadata, trace
    from maxpoolbert.inference.verifying import Reference

    tokenizer = _standalone_tokenizer(original.tokenizer)
    reference = Reference(original)
    has_types = "token_type_ids" in reference.rows[0][0]
    has_types = has_types and getattr(original.model.config.backbone_config, "type_vocab_size", 0) > 0
    program = trace(original.model, ["input_ids", "attention_mask", *["token_type_ids"] * has_types])

    def save_and_compare(*, int8: bool) -> tuple[int, float, float | None]:
        folder.mkdir()
        program.save(folder / exported.MODEL_FILE)
        (folder / exported.TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
        exported.write_settings(original, folder)
        return reference.compare(exported.ExportedClassifier.load(folder), int8=int8)

    if int8:
        save_and_compare(int8=False)  # A fault in the graph could hide within the tolerance for int8.
        shutil.rmtree(folder)
        quantize(program.model)
    remove_metadata(program.model)
    return save_and_compare(int8=int8)


def _standalone_tokenizer(tokenizer: Any) -> Any:
    """A `tokenizers.Tokenizer` that pads, and that cuts texts only if training did."""
    from tokenizers import Tokenizer

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"{type(tokenizer).__name__} cannot run without transformers. Predict from the checkpoint.")
    standalone = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    standalone.enable_padding(pad_id=tokenizer.pad_token_id or 0, pad_token=tokenizer.pad_token or "")
    standalone.no_truncation()
    if tokenizer.model_max_length < NO_LENGTH_LIMIT:
        standalone.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    return standalone
