"""Applies the parts of a recipe that `TrainingArguments` cannot express, in a run or in a user's own Trainer."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import nn
from transformers import Trainer, TrainerCallback

from maxpoolbert.forward import run_model
from maxpoolbert.problems import Problem
from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.frozen import KnownStates, compute_frozen_layers, freeze_lower_layers, frozen_digest
from maxpoolbert.training.matching import add_matching_loss
from maxpoolbert.training.probe import start_from_probe
from maxpoolbert.training.recipes import Recipe

_SAMPLE_ROWS = 200


def adapt_trainer(trainer: Trainer, recipe: Recipe, tokenizer: Any) -> None:
    model: Any = trainer.model
    if recipe.frozen_layers:
        freeze_lower_layers(model.backbone, recipe.frozen_layers)
    if recipe.freezes_words:
        model.get_input_embeddings().requires_grad_(False)
    if recipe.matching_loss:
        add_matching_loss(trainer, tokenizer)


class _WhileTraining(TrainerCallback):
    """Lends the model its frozen layers' states, unless a checkpoint or the user has changed those layers since."""

    def __init__(self, model: Any, known: KnownStates | None) -> None:
        self.model, self.known = model, known

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.known and self.known.weights == frozen_digest(self.model.backbone):
            self.model.known_states = self.known

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.model.known_states, self.known, self.model.is_fine_tuned = None, None, True


def prepare_first_step(
    trainer: Trainer,
    recipe: Recipe,
    tokenizer: Any,
    rows: Sequence[TokenRow],
    labels: np.ndarray,
    *,
    evaluated: Sequence[TokenRow] = (),
    scales_target: bool,
) -> bool:
    """Computes the frozen layers, for `evaluated` too, and starts a new head. Returns whether it fitted one."""
    args, wrapped = trainer.args, cast(Any, trainer.model)
    model = wrapped.get_base_model() if hasattr(wrapped, "peft_config") else wrapped
    shown = args.process_index == 0 and not args.disable_tqdm
    takes_stock_forward = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.torch_compile
    cached_layers = 0 if takes_stock_forward else recipe.frozen_layers
    is_regression = model.config.problem_type == Problem.REGRESSION
    with trainer.accelerator.autocast():
        model.to(args.device).eval()
        known = compute_frozen_layers(model, cached_layers, [*rows, *evaluated], progress=shown)
        trainer.add_callback(_WhileTraining(model, known))
        if model.is_fine_tuned and not (is_regression and _has_other_target(model, rows, labels)):
            return False
        if is_regression and model.is_fine_tuned:
            for weights in model.classifier.projection.parameters():
                nn.init.zeros_(weights)
        if is_regression and (scales_target or model.is_fine_tuned):
            # A head's outputs start near 0, and would never reach prices or years.
            model.config.logit_scale = float(labels.std(dtype=float)) or 1.0
            model.config.logit_offset = [float(labels.mean())]
        if recipe.starts_from_probe:
            model.known_states = known
            start_from_probe(model, tokenizer, rows, labels, progress=shown)
            model.known_states = None
    return recipe.starts_from_probe


def _has_other_target(model: Any, rows: Sequence[TokenRow], labels: np.ndarray) -> bool:
    """Classes match by name. A regression's target can be told from another only by the range of its values."""
    values, spread = run_model(model, rows[:: max(1, len(rows) // _SAMPLE_ROWS)]), labels.std()
    return abs(values.mean() - labels.mean()) > spread or not spread / 10 < values.std() < spread * 10
