"""Runs a model over tokenised rows: sorted by length for speed, and returned in the order given."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from maxpoolbert.tokens import TokenRow, batches_by_length, pad


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def input_batches(
    model: Any, rows: Sequence[TokenRow], *, max_rows: int | None = None, progress: str | None = None
) -> Iterator[tuple[list[int], dict[str, torch.Tensor]]]:
    """Batches of similar length: their rows' indices, and the model's inputs. `progress` labels a progress bar."""
    pad_id = model.config.backbone_config.pad_token_id or 0
    # A CPU is fastest while a batch's activations fit its cache. An accelerator needs more work a launch.
    max_tokens = 2048 if model.device.type == "cpu" else 32768
    batches = list(batches_by_length(rows, max_tokens=max_tokens, max_rows=max_rows))
    for batch in tqdm(batches, desc=progress, disable=progress is None, leave=False):
        inputs = pad([rows[index] for index in batch], pad_id)
        yield batch, {name: torch.from_numpy(ids).to(model.device) for name, ids in inputs.items()}


@torch.inference_mode()
def run_model(
    model: Any,
    rows: Sequence[TokenRow],
    *,
    read: Callable[[Any], torch.Tensor] = lambda output: output.logits,
    max_rows: int | None = None,
    progress: str | None = None,
) -> np.ndarray:
    """What `read` takes from the output, for each of one or more rows."""
    order, results = [], []
    for batch, inputs in input_batches(model, rows, max_rows=max_rows, progress=progress):
        order += batch
        results.append(read(model(**inputs)))
    return torch.cat(results).float().cpu().numpy()[np.argsort(order)]
