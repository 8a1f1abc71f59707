"""Applies the parts of a recipe that `TrainingArguments` cannot express, in a run or in a user's own Trainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import Trainer, TrainerCallback

from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.frozen import compute_frozen_layers, freeze_lower_layers
from maxpoolbert.training.matching import add_matching_loss
from maxpoolbert.training.probe import start_from_probe
from maxpoolbert.training.recipes import Recipe


def adapt_trainer(trainer: Trainer, recipe: Recipe, tokenizer: Any) -> None:
    model: Any = trainer.model
    if recipe.frozen_layers:
        freeze_lower_layers(model.backbone, recipe.frozen_layers)
    if recipe.freezes_words:
        model.get_input_embeddings().requires_grad_(False)
    if recipe.matching_loss and tokenizer.sep_token_id is not None:
        add_matching_loss(trainer, tokenizer)


def scale_to_target(config: Any, labels: np.ndarray) -> None:
    """A regression head's outputs start near 0, and would never reach prices or years."""
    config.logit_scale, config.logit_offset = float(labels.std(dtype=float)) or 1.0, [float(labels.mean())]


def has_other_target(config: Any, labels: np.ndarray) -> bool:
    """Classes match by name. A regression's target can be told from another only by its range."""
    return abs((config.logit_offset or [0])[0] - labels.mean()) > labels.std()


class _ForgetStates(TrainerCallback):
    def __init__(self, model: Any) -> None:
        self.model = model

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.model.known_states = None


def prepare_first_step(
    trainer: Trainer,
    recipe: Recipe,
    tokenizer: Any,
    rows: Sequence[TokenRow],
    labels: np.ndarray,
    *,
    evaluated: Sequence[TokenRow] = (),
    new_head: bool,
) -> None:
    """Computes the frozen layers, for `evaluated` too, and fits a new head's last layer."""
    args, model = trainer.args, trainer.model
    model = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[union-attr, operator]
    shown = args.process_index == 0 and not args.disable_tqdm
    takes_stock_forward = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.torch_compile
    with trainer.accelerator.autocast():
        model.to(args.device)
        if not takes_stock_forward:
            model.known_states = compute_frozen_layers(model, recipe.frozen_layers, [*rows, *evaluated], progress=shown)
            trainer.add_callback(_ForgetStates(model))
        if recipe.starts_from_probe and new_head:
            start_from_probe(model, tokenizer, rows, labels, progress=shown)
