"""The `auto` recipe for a model, a dataset and a Trainer of the user's own."""

from typing import Any

import numpy as np
from transformers import Trainer, TrainingArguments

from maxpoolbert.console import say
from maxpoolbert.errors import UserError
from maxpoolbert.problems import Problem
from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.applying import adapt_trainer, prepare_first_step
from maxpoolbert.training.arguments import hardware_arguments, use_one_gpu
from maxpoolbert.training.flags import field_names
from maxpoolbert.training.recipes import choose_recipe

_RECIPE_FLAGS = ("frozen_layers", "matching_loss")
_LARGEST_PLAIN_TARGET = 10


def recipe_trainer(
    model: Any, tokenizer: Any, train_dataset: Any, *, trainer_class: type[Trainer] = Trainer, **options: Any
) -> Trainer:
    """A `trainer_class` with the `auto` recipe's settings, frozen layers and fitted head, ready for `train()`.

    `train_dataset` holds tokenised rows with a `label` or `labels`. `options` are fields of `TrainingArguments`,
    `frozen_layers` and `matching_loss`, which win over the recipe, and Trainer's own, such as `eval_dataset`.
    """
    if "args" in options:
        raise UserError("The recipe makes the TrainingArguments. Pass their fields, such as output_dir, by name.")
    if getattr(model.config, "model_type", None) != "maxpoolbert":
        raise UserError("Make the model with MaxPoolBertForSequenceClassification.from_backbone().")
    given = {name: options.pop(name) for name in field_names(TrainingArguments) if name in options}
    flags = given | {name: options.pop(name) for name in _RECIPE_FLAGS if name in options}
    rows, labels = _read(train_dataset)
    lora, lengths = hasattr(model, "peft_config"), [len(row["input_ids"]) for row in rows]
    # The target's units are kept in the config, which peft does not save.
    if lora and model.config.problem_type == Problem.REGRESSION and np.abs(labels).max() > _LARGEST_PLAIN_TARGET:
        raise UserError("An adapter cannot store a target's units. Standardise the labels, or use maxpoolbert.train().")
    pairs = np.median([(row["input_ids"] == tokenizer.sep_token_id).sum() for row in rows]) > 1
    recipe = choose_recipe("auto", model, lengths, flags, lora=lora, pairs=bool(pairs))
    args = TrainingArguments(**hardware_arguments(given) | recipe.arguments | given)
    use_one_gpu(args)
    trainer = trainer_class(model=model, args=args, train_dataset=train_dataset, processing_class=tokenizer, **options)
    adapt_trainer(trainer, recipe, tokenizer)
    chosen = {name: given.get(name, value) for name, value in recipe.arguments.items()}
    chosen |= {name: getattr(recipe, name) for name in _RECIPE_FLAGS}
    say("Settings: " + ", ".join(f"{name} {value}" for name, value in chosen.items()))
    prepare_first_step(trainer, recipe, tokenizer, rows, labels, scales_target=not lora)
    return trainer


def _read(dataset: Any) -> tuple[list[TokenRow], np.ndarray]:
    """Each row without its padding, and the labels."""
    if not hasattr(dataset, "__len__"):
        raise UserError("The recipe depends on the number of rows, so it cannot take a streamed dataset.")
    rows, labels = [], []
    for index in range(len(dataset)):
        row = dataset[index]
        label = row.get("labels", row.get("label"))
        if "input_ids" not in row or label is None or isinstance(label, str):
            raise UserError(
                "Each training row needs `input_ids`, and numbers in `label` or `labels`. Tokenise it first."
            )
        real = np.asarray(row["attention_mask"]) != 0 if "attention_mask" in row else slice(None)
        rows.append({name: np.asarray(row[name])[real] for name in ("input_ids", "token_type_ids") if name in row})
        labels.append(np.asarray(label))
    if not rows:
        raise UserError("The training dataset is empty.")
    return rows, np.stack(labels)
