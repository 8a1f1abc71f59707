"""Training settings, for the flags that the user leaves out."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Raised when a recipe's rules change, so that a comparison never pools runs from before and after.
REVISIONS = {"auto": 1, "standard": 1}

_BATCH = 32
_LORA_RATE_FACTOR = 10  # Adapters start at zero and have few weights, so they need a higher rate.
# Activations kept for backward, in bytes for each token, layer and hidden unit; and what a batch may use.
_ACTIVATION_BYTES, _ACTIVATION_BUDGET = 80, 8e9


@dataclass(frozen=True)
class Recipe:
    arguments: dict[str, Any]  # For `TrainingArguments`.
    starts_from_probe: bool = False
    freezes_embeddings: bool = False


def choose_recipe(
    name: str, model: Any, lengths: Sequence[int], given: Mapping[str, Any], *, lora: bool, pairs: bool
) -> Recipe:
    """`lengths` are the training rows' token counts, and `given` the user's `TrainingArguments` flags."""
    config = model.config
    # Processes share one batch, so that the number of devices does not change the recipe.
    processes = int(os.environ.get("WORLD_SIZE", 1))
    per_device = given.get("per_device_train_batch_size", max(1, _BATCH // processes))
    arguments: dict[str, Any] = {"per_device_train_batch_size": per_device}
    tokens = max(lengths) + (min(per_device, len(lengths)) - 1) * sum(lengths) / len(lengths)
    activations = _ACTIVATION_BYTES * tokens * config.backbone_config.num_hidden_layers * config.hidden_size
    may_checkpoint = model.backbone.supports_gradient_checkpointing and "gradient_checkpointing" not in given
    if activations > _ACTIVATION_BUDGET and may_checkpoint:
        arguments["activation_checkpointing"] = True
    factor = _LORA_RATE_FACTOR if lora else 1
    if name == "standard":
        return Recipe(arguments | {"learning_rate": 2e-5 * factor, "num_train_epochs": 3})

    # Wider backbones want lower rates: 1e-4 for MiniLM, 3.5e-5 for BERT-base.
    rate = min(1e-4, 1e-4 * (384 / config.hidden_size) ** 1.5) * factor
    batch = per_device * processes * given.get("gradient_accumulation_steps", 1)
    steps_per_epoch = math.ceil(len(lengths) / max(batch, 1))
    # Four epochs, but at least 60 steps for a tiny set, and as few as two epochs once that is 2,000 steps.
    epochs = max(min(4, 2_000 / steps_per_epoch), 2, 60 / steps_per_epoch)
    arguments |= {"learning_rate": float(f"{rate:.2g}"), "num_train_epochs": round(epochs, 2), "warmup_steps": 0.1}
    # A mean over both texts of a pair cannot compare them, so there a probe is a worse start than a random head.
    return Recipe(arguments, starts_from_probe=not pairs, freezes_embeddings=True)
