"""A second loss for pairs of texts: each token says whether the other text holds it too.

An encoder has to learn to compare two texts, and one label a pair teaches that slowly. These labels are free, and there
is one a token. They are read along a fixed direction, so the loss adds no weights and leaves no trace in a checkpoint.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def shared_tokens(input_ids: Tensor, words: Tensor, separator_id: int) -> Tensor:
    """[rows, tokens]: true for each of `words` that occurs on both sides of its row's first separator."""
    side = (input_ids == separator_id).cumsum(1).clamp(max=1)
    row = torch.arange(len(input_ids), device=input_ids.device)[:, None]
    token = 2 * (input_ids * len(input_ids) + row)
    # Not torch.isin, which waits for the device.
    held, wanted = (token + side).masked_fill(~words, -1).flatten().sort().values, token + 1 - side
    return words & (held[torch.searchsorted(held, wanted).clamp(max=len(held) - 1)] == wanted)


def add_matching_loss(trainer: Any, tokenizer: Any) -> None:
    """Wraps the trainer's own `compute_loss`, so that label smoothing and a user's subclass keep working."""
    task_loss, width = trainer.compute_loss, trainer.model.config.hidden_size
    window = trainer.model.window_size
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    direction = (signs / width**0.5).to(trainer.args.device)
    special_ids = torch.tensor(tokenizer.all_special_ids, device=trainer.args.device)

    def compute_loss(model: Any, inputs: dict[str, Any], return_outputs: bool = False, **options: Any) -> Any:
        if not model.training:
            return task_loss(model, inputs, return_outputs=return_outputs, **options)
        loss, outputs = task_loss(model, {**inputs, "output_token_states": True}, return_outputs=True, **options)
        words = (inputs["input_ids"][..., None] != special_ids).all(-1)
        if inputs["input_ids"].shape[1] > window:  # The texts of a longer row never meet in one window.
            words &= inputs["attention_mask"].sum(1, keepdim=True) <= window
        targets = shared_tokens(inputs["input_ids"], words, tokenizer.sep_token_id)
        scores = outputs["token_states"].float() @ direction
        errors = functional.binary_cross_entropy_with_logits(scores, targets.float(), reduction="none")
        # Trainer leaves the division for gradient accumulation to a user's own loss function.
        is_scaled = trainer.loss_is_scaled_for_ga or trainer.compute_loss_func is not None
        batches = trainer.current_gradient_accumulation_steps if is_scaled else 1
        loss = loss + (errors * words).sum() / words.sum().clamp(min=1) / batches
        return (loss, outputs) if return_outputs else loss

    trainer.compute_loss = compute_loss
