"""The settings of a run, as the terminal, the card and the report show them."""

from typing import Any

import torch
from transformers import SchedulerType, TrainingArguments

from configuration_maxpoolbert import HEADS
from maxpoolbert.tokens import NO_LENGTH_LIMIT
from maxpoolbert.training.options import Options
from maxpoolbert.training.recipes import Recipe


def describe_settings(
    options: Options, recipe: Recipe, args: TrainingArguments, model: Any, tokenizer: Any
) -> dict[str, Any]:
    config, head = model.config, HEADS[model.config.head]
    cuts = tokenizer.model_max_length < NO_LENGTH_LIMIT
    precision = {"no": "float32"}.get(args.mixed_precision, f"{args.mixed_precision} with float32 weights")
    settings = {
        "head": config.head,
        **{name: getattr(config, name) for name, applies in head.settings.items() if applies},
        "recipe": options.recipe,
        "frozen_layers": recipe.frozen_layers or None,
        "matching_loss": recipe.matching_loss or None,
        "learning_rate": args.learning_rate,
        "schedule": SchedulerType(args.lr_scheduler_type).value,
        "warmup_steps": args.warmup_steps,
        "weight_decay": args.weight_decay,
        "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "num_train_epochs": args.num_train_epochs if args.max_steps < 0 else None,
        "max_steps": args.max_steps if args.max_steps >= 0 else None,
        "max_seq_length": tokenizer.model_max_length if cuts else "none",
        "window_size": model.window_size if tokenizer.model_max_length > model.window_size else None,
        "seed": args.seed,
        "precision": precision,
        "device": args.device.type,
        "threads": torch.get_num_threads() if args.device.type == "cpu" else None,
        "processes": args.world_size,
    }
    if options.use_lora:
        settings |= {name: getattr(options, name) for name in ("lora_rank", "lora_alpha", "lora_dropout")}
    return {name: value for name, value in settings.items() if value is not None}
