"""Replaces the code in a checkpoint with the installed code, if both give the same logits."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save

from loading_maxpoolbert import require_weights, safetensors_folder, without_loading_reports
from maxpoolbert.console import quiet_libraries
from maxpoolbert.errors import UserError, explained
from maxpoolbert.files import staging_folder, written_whole
from maxpoolbert.training.folder import is_model_file
from modeling_maxpoolbert import MaxPoolBertForSequenceClassification

type Batch = dict[str, torch.Tensor]

_TOLERANCE = 1e-3  # As a share of the logits' typical size. Newer code may add in another order.
_LONGEST_WINDOW = 1024  # Attention over longer windows takes gigabytes.
_AS_A_DOWNLOADER = """
import sys, torch, transformers
folder, *installed = sys.argv[1:]
sys.modules.update(dict.fromkeys(installed))
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    folder, trust_remote_code=True, dtype=torch.float32, use_safetensors=True, attn_implementation=None
)
with torch.no_grad():
    torch.save(torch.cat([model(**batch).logits for batch in torch.load("batches.pt")]), "logits.pt")
"""


def refresh(model: str | os.PathLike[str], *, trust_remote_code: bool = False) -> str:
    """Gives the checkpoint in the folder `model` the installed code, and returns a line that says what was done.

    The check runs the folder's own code, which `trust_remote_code` must allow. A failure changes nothing.
    """
    folder = Path(model).expanduser()
    if not (folder / "config.json").is_file():
        raise UserError(
            f"There is no checkpoint at {model}. Name a folder that train wrote, or fetch one from the Hub with "
            "`hf download NAME --local-dir FOLDER`."
        )
    installed = _load_with_installed_code(folder)
    with tempfile.TemporaryDirectory() as scratch:
        custom_object_save(installed, scratch)
        old, new = _read_code(folder), _read_code(Path(scratch))
    if old == new:
        return f"{model} already has the installed code."
    if not trust_remote_code:
        raise UserError(
            f"Checking the logits runs the Python files in {model}, with your permissions. "
            "If you wrote them or have read them, add --trust_remote_code."
        )

    batches = _sample_batches(installed)
    with torch.no_grad():
        after = torch.cat([installed(**batch).logits for batch in batches])
    before = _logits_of_own_code(folder, batches, hidden=[Path(name).stem for name in old | new])
    # An offset, such as the mean of a regression's target, would hide any difference.
    typical = (after - torch.tensor(installed.config.logit_offset or 0.0)).square().mean().sqrt().item()
    if before.shape != after.shape or not torch.allclose(before, after, rtol=1e-6, atol=_TOLERANCE * typical):
        raise UserError(
            f"The installed code gives other logits than the code in {model}, so nothing was changed. "
            "Keep this checkpoint's code, or train the model again."
        )
    with explained(f"Cannot write to {model}, so nothing was changed", "Check its permissions and the free space."):
        _replace_code(folder, old, new)
    moved = (after - before).abs().max()
    return (
        f"Refreshed the code in {model}. Its logits {f'moved by at most {moved:.1g}' if moved else 'did not change'}."
    )


def _load_with_installed_code(folder: Path) -> Any:
    with explained(f"Cannot load the model {folder}"), without_loading_reports(), quiet_libraries():
        # A stored attention implementation can name code on the Hub, so the default replaces it.
        model, report = MaxPoolBertForSequenceClassification.from_pretrained(
            safetensors_folder(folder, {}), dtype=torch.float32, attn_implementation=None, output_loading_info=True
        )
        require_weights(folder, report["missing_keys"])
    if json.loads((folder / "config.json").read_bytes()).get("auto_map") != model.config.auto_map:
        raise UserError(
            f"The auto_map in {folder / 'config.json'} names other code than MaxPoolBERT's files, so new ones would "
            "have no effect. Load the model with maxpoolbert and save it again."
        )
    return model


def _read_code(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*.py") if is_model_file(path.name)}


def _sample_batches(model: Any) -> list[Batch]:
    """Random tokens, as a checkpoint may lack a tokenizer: one row, padded rows, and rows of several windows."""
    config, window = model.config.backbone_config, min(model.window_size, _LONGEST_WINDOW)
    generator, batches = torch.Generator().manual_seed(0), []
    for lengths in (torch.tensor([8]), torch.arange(3, 19), torch.tensor([window, 2 * window])):
        positions = torch.arange(int(lengths.max()))
        real = positions < lengths[:, None]
        ids = torch.randint(config.vocab_size, real.shape, generator=generator)
        batch = {"input_ids": ids.where(real, config.pad_token_id or 0), "attention_mask": real.long()}
        if getattr(config, "type_vocab_size", 0) > 1:
            batch["token_type_ids"] = (real & (positions > lengths[:, None] // 2)).long()
        batches.append(batch)
    return batches


def _logits_of_own_code(folder: Path, batches: list[Batch], *, hidden: list[str]) -> torch.Tensor:
    """In a process of its own, where the `hidden` modules cannot stand in for its files and it cannot alter ours."""
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(batches, Path(scratch, "batches.pt"))
        finished = subprocess.run(
            [sys.executable, "-c", _AS_A_DOWNLOADER, folder.resolve(), *hidden],
            cwd=scratch,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(Path(scratch, "modules"))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not Path(scratch, "logits.pt").exists():
            reason = finished.stderr.strip().rpartition("\n")[2] or f"exit code {finished.returncode}"
            raise UserError(
                f"The code in {folder} does not run here ({reason}), so nothing was checked or changed. "
                "For a copy with the installed code, unchecked, load the model with maxpoolbert and save it again."
            )
        return torch.load(Path(scratch, "logits.pt"), weights_only=True)


def _replace_code(folder: Path, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> None:
    """Both sets are on the disk before the first rename, so going back needs no free space."""
    with staging_folder(folder) as staged:
        for age, files in {"old": old, "new": new}.items():
            for name, code in files.items():
                with written_whole(staged / age / name) as path:
                    path.write_bytes(code)

        def move_in(age: str, files: Mapping[str, bytes]) -> None:
            for name in files:
                (staged / age / name).replace(folder / name)
            for name in {*old, *new} - {*files}:
                (folder / name).unlink(missing_ok=True)

        try:
            move_in("new", new)
        except BaseException:  # Ctrl-C too: half of each version may not run.
            move_in("old", old)
            raise
