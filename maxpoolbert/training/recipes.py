"""Training settings, for the flags that the user leaves out. docs/results.md has the evidence for each rule."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxpoolbert.errors import UserError
from maxpoolbert.problems import Problem
from maxpoolbert.training.frozen import most_frozen_layers

# Raised when a recipe's rules change, so that a comparison never pools runs from before and after.
REVISIONS = {"auto": 3, "standard": 1}

_BATCH = 32
_LORA_RATE_FACTOR = 10  # Adapters start at zero and have few weights, so they need a higher rate.
_ACTIVATION_BUDGET = 8e9
_SMALL_SET = 20_000  # More rows than this have something to teach the lower layers too.
_MOST_RELATIONS = 5  # More labels than this are topics of two fields, such as a subject and a body.
_FEW_A_CLASS = 100  # With more rows a class, the validation rows add nothing that can be measured.


@dataclass(frozen=True)
class Recipe:
    arguments: dict[str, Any]  # For `TrainingArguments`.
    frozen_layers: int = 0
    freezes_words: bool = False
    starts_from_probe: bool = False
    matching_loss: bool = False
    reuses_validation: bool = False


def activation_bytes(tokens: float, layers: int, hidden_size: int) -> float:
    """About what a batch keeps for backward."""
    return 80 * tokens * layers * hidden_size


def choose_recipe(
    name: str, model: Any, lengths: Sequence[int], given: Mapping[str, Any], *, lora: bool, pairs: bool
) -> Recipe:
    """`lengths` are the training rows' token counts, and `given` the user's flags."""
    config, depth = model.config, model.config.backbone_config.num_hidden_layers
    is_auto, most_frozen = name == "auto", most_frozen_layers(model)
    # LoRA is asked to adapt every layer.
    usually_frozen = min(depth // 3, most_frozen) if is_auto and not lora and len(lengths) <= _SMALL_SET else 0
    frozen = given.get("frozen_layers", usually_frozen)
    if not 0 <= frozen <= most_frozen:
        raise UserError(f"Set --frozen_layers from 0 to {most_frozen}: the layers that the head reads are trained.")
    compares = pairs and config.num_labels <= _MOST_RELATIONS
    matching = pairs and given.get("matching_loss", is_auto and compares)

    # Processes share one batch, so that the number of devices does not change the recipe.
    processes = int(os.environ.get("WORLD_SIZE", 1))
    per_device = given.get("per_device_train_batch_size", max(1, _BATCH // processes))
    arguments: dict[str, Any] = {"per_device_train_batch_size": per_device}
    tokens = max(lengths) + (min(per_device, len(lengths)) - 1) * sum(lengths) / len(lengths)
    may_checkpoint = model.backbone.supports_gradient_checkpointing and "gradient_checkpointing" not in given
    if activation_bytes(tokens, depth - frozen, config.hidden_size) > _ACTIVATION_BUDGET and may_checkpoint:
        arguments["activation_checkpointing"] = True
    factor = _LORA_RATE_FACTOR if lora else 1
    if not is_auto:
        arguments |= {"learning_rate": 2e-5 * factor, "num_train_epochs": 3}
        return Recipe(arguments, frozen, matching_loss=matching)

    # Larger backbones want lower rates: 2e-4 for MiniLM-L6, 5e-5 for BERT-base, 1.9e-5 for BERT-large.
    rate = min(1e-3, factor * 2e-4 * min(1, 384 * 6 / (config.hidden_size * depth)))
    batch = per_device * processes * given.get("gradient_accumulation_steps", 1)
    steps_per_epoch = math.ceil(len(lengths) / max(batch, 1))
    # Four epochs, but at least 60 steps for a tiny set, and as few as two epochs once that is 2,000 steps.
    epochs = max(min(4, 2_000 / steps_per_epoch), 2, 60 / steps_per_epoch)
    arguments |= {"learning_rate": float(f"{rate:.2g}"), "num_train_epochs": round(epochs, 2), "warmup_steps": 0.1}
    is_scarce = config.problem_type == Problem.SINGLE_LABEL.value and len(lengths) < _FEW_A_CLASS * config.num_labels
    return Recipe(
        arguments,
        frozen,
        freezes_words=given.get("frozen_layers") != 0,
        starts_from_probe=not compares,  # A mean over both texts cannot compare them: a random head does better.
        matching_loss=matching,
        reuses_validation=is_scarce and not compares,
    )
