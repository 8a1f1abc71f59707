"""One training step through Trainer: batch, forward, backward, clipping and the optimizer."""

import statistics
import tempfile
from argparse import Namespace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.turns import Turn, matrix_limit, peak_memory, print_table, take_turns
from benchmarks.workload import Workload
from maxpoolbert.allocator import keep_freed_memory
from maxpoolbert.forward import best_device
from maxpoolbert.tokens import TokenRow, tokenize
from maxpoolbert.training.arguments import has_native_bf16, training_arguments
from maxpoolbert.training.lora import add_lora
from maxpoolbert.training.trained_rows import train_only_seen_tokens
from maxpoolbert.training.trainer import Collator, make_trainer, with_labels

_WARM_UP_STEPS = 2


class _TakeTurns(TrainerCallback):
    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.turn.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.turn.end()
        if state.global_step < state.max_steps:
            self.turn.begin()


def _train(
    name: str, bf16: bool, workload: Workload, rows: list[TokenRow], order: list[int], settings: Namespace, turn: Turn
) -> int:
    """Returns the peak memory above the process at rest, the weights and the optimizer's state."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    torch.backends.cuda.enable_cudnn_sdp(name in ("stock", "ours, plain Trainer"))
    at_rest = peak_memory()
    model = workload.new_model(ours=name.startswith("ours"))
    model = add_lora(model, rank=8, alpha=16, dropout=0) if settings.use_lora else model
    flags = {"per_device_train_batch_size": settings.batch_size, "bf16": bf16, "use_cpu": best_device().type == "cpu"}
    flags |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "learning_rate": 2e-5}
    flags |= {"save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        if name in ("ours, float32", "ours"):
            keep_freed_memory()
            arguments, ordered = training_arguments(folder, {}, flags), [rows[index] for index in order]
            trainer = make_trainer(model, arguments, workload.task, Collator(tokenizer), ordered, None)
            # By every row, so that it trains as many embedding rows as a whole run would.
            train_only_seen_tokens(trainer, (row["input_ids"] for row in rows))
        else:
            plain = [{key: values.tolist() for key, values in rows[index].items()} for index in order]
            trainer = Trainer(model, TrainingArguments(folder, **flags), DataCollatorWithPadding(tokenizer), plain)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_TakeTurns(turn))
        trainer.train()
    assert trainer.optimizer is not None
    held = [*model.parameters(), *(value for state in trainer.optimizer.state.values() for value in state.values())]
    return peak_memory() - at_rest - sum(tensor.nbytes for tensor in held)


def _orders(lengths: np.ndarray, settings: Namespace) -> tuple[list[int], list[int]]:
    """Random batches, and perfectly length-grouped ones from evenly spaced quantiles of the whole set."""
    size, steps = settings.batch_size, _WARM_UP_STEPS + settings.rounds * settings.steps
    random = np.resize(np.random.default_rng(0).permutation(len(lengths)), steps * size)
    quantiles = [
        (step % settings.steps + 0.5) / settings.steps for step in range(-_WARM_UP_STEPS, steps - _WARM_UP_STEPS)
    ]
    starts = [max(0, int(quantile * len(lengths)) - size // 2) for quantile in quantiles]
    by_length = lengths.argsort(kind="stable")
    grouped = np.concatenate([by_length.take(range(start, start + size), mode="clip") for start in starts])
    return random.tolist(), grouped.tolist()


def measure(workload: Workload, settings: Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.model, model_max_length=settings.max_seq_length)
    rows = with_labels(tokenize(tokenizer, workload.train.texts)[0], workload.train.labels)
    lengths = np.array([len(row["input_ids"]) for row in rows])
    random, grouped = _orders(lengths, settings)
    native = has_native_bf16(use_cpu=best_device().type == "cpu")
    uses_bf16 = {"stock": False, "tuned stock": native, "ours, plain Trainer": False, "ours, float32": False}
    uses_bf16 |= {"ours": True} if native else {}
    orders = {name: grouped if name == "tuned stock" else random for name in uses_bf16}
    config, turns = AutoConfig.from_pretrained(workload.model), len(random) // settings.batch_size
    contenders: dict[str, Any] = {
        name: partial(_train, name, bf16, workload, rows, orders[name], settings) for name, bf16 in uses_bf16.items()
    }
    for bf16 in {False, native}:
        contenders[f"limit {bf16}"] = partial(
            matrix_limit, config.hidden_size, torch.bfloat16 if bf16 else torch.float32, turns
        )
    seconds, results = take_turns(contenders, turns)

    # Each weight of a layer's six linear maps costs two operations a token, in three products (two if it is frozen).
    per_token = (4 if settings.use_lora else 6) * 12 * config.hidden_size**2 * config.num_hidden_layers
    rounds, shares = {}, {}
    for name, bf16 in uses_bf16.items():
        timed = seconds[name][_WARM_UP_STEPS:]
        rounds[name] = [statistics.mean(steps) for steps in batched(timed, settings.steps, strict=True)]
        limit = results[f"limit {bf16}"] / statistics.median(seconds[f"limit {bf16}"])
        tokens = lengths[orders[name][_WARM_UP_STEPS * settings.batch_size :]].sum()
        shares[name] = f"{per_token * tokens / sum(timed) / limit:.0%} of {limit / 1e9:.0f} GFLOP/s"
    memory = {name: f"{results[name] / 1e6:,.0f}" for name in uses_bf16}
    title = f"Step: {workload.title}, batch {settings.batch_size}{', LoRA' if settings.use_lora else ''}"
    print_table(title, rounds, {"peak MB above weights and optimizer": memory, "matrix-product limit": shares})
