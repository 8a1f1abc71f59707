"""Guesses how long a run will take, from a timed pass over one batch."""

import time

import torch
from transformers import Trainer

from maxpoolbert.training.plan import Plan

_SAMPLE_ROWS = 8  # On a CPU, where time follows the tokens. An accelerator gets a whole batch.
_SETUP_SECONDS = 2
_SCORING_COST = 1 / 3  # Of a row's training cost, because there is no backward pass.


def estimate_seconds(plan: Plan, trainer: Trainer, paces: dict[str, float]) -> float:
    """`paces` holds the seconds for a row of the runs seen so far. Heads cost about the same, so they share one."""
    args, options, rows = plan.args, plan.request.options, len(plan.train_rows)
    length = plan.tokenizer.model_max_length
    kind = repr([plan.task.name, options.model_name_or_path, options.use_lora, length, args.bf16])
    if kind not in paces:
        try:
            paces[kind] = _seconds_a_row(plan, trainer)
        except RuntimeError, MemoryError:  # A batch that does not fit fails its own runs, and not the whole grid.
            return _SETUP_SECONDS
    batch = min(rows, args.train_batch_size * args.gradient_accumulation_steps)
    trained = args.max_steps * batch if args.max_steps > 0 else args.num_train_epochs * rows
    scored = sum(map(len, [*plan.task.validation.values(), *plan.task.test.values()]))
    return _SETUP_SECONDS + paces[kind] * (trained + _SCORING_COST * scored)


def _seconds_a_row(plan: Plan, trainer: Trainer) -> float:
    args, rows = plan.args, trainer.train_dataset
    count = min(_SAMPLE_ROWS, args.train_batch_size) if args.device.type == "cpu" else args.train_batch_size
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))  # type: ignore[arg-type]
    typical = [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]
    batch = {name: tensor.to(args.device) for name, tensor in trainer.data_collator(typical).items()}
    model = plan.model.to(args.device).train()
    for _ in range(2):  # The first pass warms the kernels up.
        started = time.monotonic()
        with trainer.accelerator.autocast():
            loss = model(**batch).loss
        loss.backward()
        loss.item()
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
    return (time.monotonic() - started) / count
