"""Replays a step's forward and backward as one CUDA graph.

A GPU finishes a small batch's thousand kernels faster than Python can launch them. A graph needs fixed shapes, so a
batch's width and its number of tokens are rounded up to a few sizes, and each size has a graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor
from torch.nn import functional
from transformers import Trainer, TrainingArguments

from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.recipes import activation_bytes
from packing_maxpoolbert import packable_layers

# Graphs hold a second copy of the activations. A batch above this share of the GPU keeps it busy without them.
_MEMORY_SHARE = 1 / 16
_LEAST_WIDTH, _LEAST_TOKEN_STEP = 32, 128
# Each of these runs Python, or asks the device a question, inside a step.
_UNRECORDABLE = (
    *("torch_compile", "activation_checkpointing", "gradient_checkpointing", "auto_find_batch_size"),
    *("neftune_noise_alpha", "torch_empty_cache_steps", "debug", "fsdp", "deepspeed"),
)


def gains_from_graphs(model: Any, args: TrainingArguments, rows: Sequence[TokenRow]) -> bool:
    is_alone = args.distributed_state is not None and args.distributed_state.distributed_type == DistributedType.NO
    if args.device.type != "cuda" or torch.version.hip or not is_alone or not packable_layers(model.backbone):
        return False
    if any(getattr(args, flag) for flag in _UNRECORDABLE) or not args.optim.startswith("adamw_torch"):
        return False
    tokens = args.train_batch_size * sum(len(row["input_ids"]) for row in rows) / len(rows)
    return len(model.config.logit_offset or ()) <= 1 and _is_small(model.config, tokens, args.device)


def _is_small(config: Any, tokens: float, device: torch.device) -> bool:
    size = activation_bytes(tokens, config.backbone_config.num_hidden_layers, config.hidden_size)
    return size <= _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory


def rounded_shape(rows: int, width: int, tokens: int, window: int) -> tuple[int, int]:
    """The width, which only attention pays for, and the tokens, which rise by an eighth at most in a large batch."""
    width = min(window, max(_LEAST_WIDTH, 2 ** (width - 1).bit_length()))
    return width, min(rows * width, tokens + -tokens % max(_LEAST_TOKEN_STEP, 2 ** (tokens.bit_length() - 4)))


@dataclass
class _Recording:
    inputs: dict[str, Tensor]
    graph: torch.cuda.CUDAGraph
    loss: Tensor


class ReplayingTrainer(Trainer):
    """A shape's first step runs as usual, which warms its kernels up, and its second is recorded.

    Both draw the same random numbers, so a resumed run, which records anew, equals an unbroken one.
    """

    def train(self, *args: Any, **kwargs: Any) -> Any:
        trained = [weights for weights in self.model.parameters() if weights.requires_grad]  # type: ignore[union-attr]
        sizes = [weights.numel() for weights in trained]
        self._all_gradients = trained[0].new_empty(sum(sizes))  # Every graph adds to these, at fixed addresses.
        self._gradients = [(w, g.view_as(w)) for w, g in zip(trained, self._all_gradients.split(sizes), strict=True)]
        self._recordings: dict[tuple[int, ...], _Recording | None] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        try:
            return super().train(*args, **kwargs)
        finally:
            del self._recordings, self._gradients, self._all_gradients

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if self._gradients[0][0].grad is None:  # Trainer has dropped them after the optimizer's step.
            self._all_gradients.zero_()
            for weights, gradient in self._gradients:
                weights.grad = gradient
        classifier = model.get_base_model() if hasattr(model, "peft_config") else model
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        (rows, width), tokens = inputs["input_ids"].shape, int(inputs["attention_mask"].sum())
        if width > classifier.window_size or not _is_small(classifier.config, tokens, self.args.device):
            return step(inputs)

        rounded, capacity = rounded_shape(rows, width, tokens, classifier.window_size)
        fills = {"input_ids": classifier.config.backbone_config.pad_token_id or 0}
        inputs = {
            name: values if name == "labels" else functional.pad(values, (0, rounded - width), value=fills.get(name, 0))
            for name, values in inputs.items()
        }
        classifier.token_capacity = capacity
        try:
            return self._replay((rows, rounded, capacity, self.current_gradient_accumulation_steps), step, inputs)
        finally:
            classifier.token_capacity = None

    def _replay(self, shape: tuple[int, ...], step: partial[Tensor], inputs: dict[str, Tensor]) -> Tensor:
        if shape not in self._recordings:
            self._recordings[shape] = None
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # Libraries set their workspaces up for each stream.
                loss = step(inputs)
            self._stream.synchronize()
            return loss
        recording = self._recordings[shape]
        if recording is None:
            own, graph = {name: values.clone() for name, values in inputs.items()}, torch.cuda.CUDAGraph()
            # "thread_local" lets a data loader's thread go on pinning memory.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                recording = self._recordings[shape] = _Recording(own, graph, step(own))
        for name, values in inputs.items():
            recording.inputs[name].copy_(values)
        recording.graph.replay()
        return recording.loss.clone()  # Graphs share their memory, so the next one may write over it.

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self._operations_a_token * inputs["input_ids"].numel()

    @cached_property
    def _operations_a_token(self) -> int:
        """Trainer counts the model's weights at every step, which would take a fifth of a replayed one."""
        return super().floating_point_ops({"input_ids": torch.empty(1)})
