"""Runs a BERT-shaped backbone on real tokens only, through the backbone's own modules.

All tokens of a batch form one [T, hidden] matrix. Attention alone needs rows, and gets them in groups of similar
length. Shapes: N rows, W tokens a padded row, T real tokens, S slots in all groups.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

try:
    from .kernels_maxpoolbert import dropout, fast_kernels, recomputing
except ImportError:
    from kernels_maxpoolbert import dropout, fast_kernels, recomputing

varlen_attn: Any = None
with contextlib.suppress(ImportError):
    from torch.nn.attention.varlen import varlen_attn

# Starting one more attention group on a CPU costs about as much as this many attention scores.
_GROUP_COST = 60_000
# A group's scores, and this many rows of the feed-forward block, stay within a CPU's cache.
_GROUP_SCORES = 2**21
_FEED_FORWARD_ROWS = 2048


class _Layer(NamedTuple):
    """The parts of a post-norm encoder layer. The tables below hold their paths in each family."""

    query: Any
    key: Any
    value: Any
    score_dropout: Any
    mix: Any
    mix_dropout: Any
    attention_norm: Any
    expand: Any
    activation: Any
    contract: Any
    output_dropout: Any
    output_norm: Any


_BERT = _Layer(
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.self.dropout"),
    *("attention.output.dense", "attention.output.dropout", "attention.output.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.dropout", "output.LayerNorm"),
)
_DISTILBERT = _Layer(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.dropout"),
    *("attention.out_lin", None, "sa_layer_norm"),
    *("ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout", "output_layer_norm"),
)
_FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), ("encoder", _BERT)),
    "distilbert": ("transformer", _DISTILBERT),
}


def packable_layers(backbone: Any) -> list[tuple[nn.Module, _Layer]] | None:
    """Each layer with its parts, or None where the packed path would not do what the backbone's forward does."""
    if backbone.config.model_type not in _FAMILIES or not hasattr(torch, "get_autocast_dtype"):  # From torch 2.4.
        return None
    stack_name, paths = _FAMILIES[backbone.config.model_type]
    try:
        stack = getattr(backbone, stack_name)
        bypassed = [backbone, stack]
        layers = [(layer, _Layer(*_find(layer, paths, bypassed))) for layer in stack.layer]
        return layers if all(map(_is_unmodified, bypassed)) else None
    except AttributeError:  # A later transformers or torch may lay its modules out differently.
        return None


def _find(layer: nn.Module, paths: _Layer, containers: list[nn.Module]) -> list[Any]:
    """The parts at these paths. The modules on the way to them are added to `containers`."""
    found = {"": layer}

    def at(path: str) -> Any:
        if path not in found:
            parent, _, name = path.rpartition(".")
            found[path] = getattr(at(parent), name)
        return found[path]

    parts = [path and at(path) for path in paths]
    containers += [module for path, module in found.items() if path not in paths]
    return parts


def _is_unmodified(module: nn.Module) -> bool:
    """False if FSDP, offloading or a user's hook depends on this module's forward being called."""
    if "forward" in vars(module) or not type(module).__module__.startswith("transformers."):
        return False
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()]
    # transformers leaves hooks of its own behind once it has been asked for hidden states.
    return not hooks or all(str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


class _Rearrange(torch.autograd.Function):
    """Moves rows between two layouts, with zeros in the gaps. No row is used twice, so backward is a move as well."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: tuple[Tensor, Tensor], back: tuple[Tensor, Tensor]) -> Tensor:
        ctx.there, ctx.back = there, back
        index, gaps = there
        return rows.index_select(0, index).index_fill_(0, gaps, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Rearrange.apply(gradient.contiguous(), ctx.back, ctx.there), None, None


class _Layout:
    """Puts row `i` of a matrix at `slots[i]` of a larger one, and takes it back with `spare` rows of zeros below."""

    def __init__(self, slots: Tensor, size: int, spare: int, device: torch.device) -> None:
        index = slots.new_full((size,), -1).index_copy_(0, slots, torch.arange(len(slots), device=slots.device))
        self.there = index.clamp(min=0).to(device), (index < 0).nonzero()[:, 0].to(device)
        gaps = torch.arange(len(slots), len(slots) + spare, device=slots.device)
        self.back = functional.pad(slots, (0, spare)).to(device), gaps.to(device)

    def spread(self, rows: Tensor) -> Tensor:
        return _Rearrange.apply(rows, self.there, self.back)

    def collect(self, rows: Tensor) -> Tensor:
        return _Rearrange.apply(rows, self.back, self.there)


def _spare_rows(tokens: int) -> int:
    """Rounds a large batch up by about 1%. Sizes that recur reuse oneDNN's kernels and the allocator's blocks."""
    return -tokens % max(16, 2 ** (tokens.bit_length() - 6)) if tokens >= 256 else 0


def _group_by_length(lengths: list[int], heads: int) -> list[tuple[int, int]]:
    """(rows, width) of each group, for lengths in falling order. A group ends when a new one would cost less."""
    if lengths[0] != lengths[-1]:  # oneDNN compiles a kernel for each new shape, and softmax likes whole vectors.
        lengths = [-(-length // 8) * 8 for length in lengths]
    groups: list[tuple[int, int]] = []
    wasted = 0
    for length in lengths:
        rows, width = groups[-1] if groups else (0, 0)
        wasted += heads * (width - length) * (width + length + 64)  # A padded slot costs its copies too.
        if rows and wasted <= _GROUP_COST and (rows + 1) * heads * width**2 <= _GROUP_SCORES:
            groups[-1] = rows + 1, width
        else:
            groups.append((1, length))
            wasted = 0
    return groups


class PackedBatch:
    """One pass over a batch. With `first_only`, the last layer computes, and every layer yields, first tokens alone."""

    def __init__(self, mask: Tensor, heads: int, first_only: bool) -> None:
        self.device, self.shape, self.heads, self.first_only = mask.device, mask.shape, heads, first_only
        mask = mask.cpu()  # The one wait for the device: every index is worked out here, on the host.
        self.lengths = mask.sum(1)
        self.starts = self.lengths.cumsum(0) - self.lengths
        on_cpu, real = self.device.type == "cpu", mask.flatten().nonzero()[:, 0]
        is_full = len(real) == mask.numel()
        self.spare = _spare_rows(len(real)) if on_cpu and self.lengths.min() < self.lengths.max() else 0
        self.padded = None if is_full else _Layout(real, mask.numel(), self.spare, self.device)
        self.first_tokens = self.starts.to(self.device)
        widths, self.order = self.lengths.sort(descending=True, stable=True)
        # An accelerator is bound by kernel launches, not by padded scores, so it gets one group.
        self.groups = _group_by_length(widths.tolist(), heads) if on_cpu else [(len(widths), int(widths[0]))]
        self.sizes = [rows for rows, _ in self.groups]
        self.key_masks = [  # [rows, 1, 1, width], or None for a group without padding
            (torch.arange(width, device=mask.device) < lengths[:, None, None, None]).to(self.device)
            if lengths[-1] < width
            else None
            for lengths, (_, width) in zip(widths.split(self.sizes), self.groups, strict=True)
        ]

    @functools.cached_property
    def grouped(self) -> _Layout:
        """From [T * heads, size] to each group's [rows, heads, width, size] in turn."""
        widths = self.lengths.new_tensor([width for rows, width in self.groups for _ in range(rows)])
        rank = self.order.argsort().repeat_interleave(self.lengths)  # [T]
        place = torch.arange(len(rank), device="cpu") - self.starts.repeat_interleave(self.lengths)
        first_head = (widths.cumsum(0) - widths)[rank] * self.heads + place
        slots = first_head[:, None] + torch.arange(self.heads, device="cpu") * widths[rank, None]
        return _Layout(slots.flatten(), int(widths.sum()) * self.heads, self.spare * self.heads, self.device)

    @functools.cached_property
    def bounds(self) -> Tensor:
        return functional.pad(self.lengths.cumsum(0), (1, 0)).to(self.device, torch.int32)

    def unpack(self, states: Tensor) -> Tensor:
        """What `run` yields -> [N, W, hidden], or [N, 1, hidden] for first tokens."""
        if self.first_only:
            return states[:, None]
        return (self.padded.spread(states) if self.padded else states).view(*self.shape, -1)

    def run(
        self, backbone: Any, layers: list[tuple[nn.Module, _Layer]], inputs: dict[str, Tensor], known: Any = None
    ) -> Iterator[Tensor]:
        """Yields the embedding output and then each layer's output, keeping none of them.

        `known` is a number of layers and their output for the real tokens. It is then the first thing yielded.
        """
        done, states = known or (0, self._embed(backbone, inputs))
        states = functional.pad(states, (0, 0, 0, self.spare)) if known else states
        for index, (module, parts) in enumerate(layers[done:], done):
            yield states[self.first_tokens] if self.first_only else states
            checkpoints = module.training and getattr(module, "gradient_checkpointing", False)
            step: Callable[..., Tensor] = self._layer
            if checkpoints and torch.is_grad_enabled():
                step = functools.partial(checkpoint, step, use_reentrant=False)
            states = step(parts, states, self.first_only and index == len(layers) - 1, checkpoints)
        yield states

    def _embed(self, backbone: Any, inputs: dict[str, Tensor]) -> Tensor:
        if "position_ids" not in inputs:
            padding_id = getattr(backbone.embeddings, "padding_idx", None)
            if padding_id is None:
                positions = torch.arange(self.shape[1], device=self.device).expand(self.shape)
            else:  # The RoBERTa family counts the tokens that are not padding, from padding_id + 1.
                counts = inputs["input_ids"] != padding_id
                positions = counts.cumsum(1) * counts + padding_id
            inputs = {**inputs, "position_ids": positions}
        if self.padded:
            inputs = {name: self.padded.collect(values.flatten())[None] for name, values in inputs.items()}
        with fast_kernels(self.device, 0, backbone.training):
            states = backbone.embeddings(**inputs).flatten(0, 1)
            return backbone.embeddings_project(states) if hasattr(backbone, "embeddings_project") else states

    def _layer(self, layer: _Layer, states: Tensor, first_only: bool, checkpoints: bool) -> Tensor:
        kernels = fast_kernels(self.device, states.numel() * states.shape[1], layer.output_dropout.training)
        # Autocast would make, and keep for backward, one copy for each of the three projections.
        autocast = self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type)
        source = states.to(torch.get_autocast_dtype(self.device.type)) if autocast else states
        with kernels:
            query = layer.query(source[self.first_tokens] if first_only else source)
            key, value = layer.key(source), layer.value(source)
        rate = layer.score_dropout.p if layer.score_dropout.training else 0.0
        context = self._attend(query, key, value, rate, first_only)
        with kernels:
            update = layer.mix_dropout(layer.mix(context)) if layer.mix_dropout else layer.mix(context)
        states = layer.attention_norm(update + (states[self.first_tokens] if first_only else states))

        def feed_forward(rows: Tensor) -> Tensor:
            with kernels:
                expanded = layer.expand(rows)
                activated = layer.activation(expanded)
                # In float32 this is a fifth of what a layer keeps. Checkpointing keeps none of it anyway.
                saves_memory = expanded.dtype == torch.float32 and expanded.requires_grad and not checkpoints
                with recomputing(activated, layer.activation, expanded) if saves_memory else contextlib.nullcontext():
                    update = layer.contract(activated)
                update = layer.output_dropout(update)
            return layer.output_norm(update + rows)

        if self.device.type != "cpu" or torch.is_grad_enabled() or len(states) <= _FEED_FORWARD_ROWS:
            return feed_forward(states)
        return torch.cat([feed_forward(rows) for rows in states.split(_FEED_FORWARD_ROWS)])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rate: float, first_only: bool) -> Tensor:
        size = key.shape[-1] // self.heads
        query, key, value = (part.view(-1, self.heads, size) for part in (query, key, value))
        if not rate and not first_only and _has_varlen_kernel(query):
            longest = self.groups[0][1]
            return varlen_attn(query, key, value, self.bounds, self.bounds, longest, longest).flatten(1)
        if len(self.groups) == 1 and self.key_masks[0] is None:  # Rows of one length need no regrouping.
            shape = (self.shape[0], -1, self.heads, size)
            query, key, value = (part.view(shape).transpose(1, 2) for part in (query, key, value))
            return _attention(query, key, value, None, rate).transpose(1, 2).reshape(-1, self.heads * size)

        def by_group(part: Tensor) -> list[Tensor]:
            pieces = self.grouped.spread(part.flatten(0, 1)).split([n * self.heads * w for n, w in self.groups])
            return [piece.view(n, self.heads, w, size) for piece, (n, w) in zip(pieces, self.groups, strict=True)]

        queries = query[self.order, :, None].split(self.sizes) if first_only else by_group(query)
        groups = zip(queries, by_group(key), by_group(value), self.key_masks, strict=True)
        context = torch.cat([_attention(*group, rate=rate).reshape(-1, size) for group in groups])
        if first_only:
            return context.view(len(query), -1)[self.order.argsort()]
        return self.grouped.collect(context).view(len(query), -1)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    # On a CPU, torch's attention has slow dropout masks, and a bf16 backward that takes up to five times as long.
    if not (query.is_cpu and (rate or (query.requires_grad and query.dtype != torch.float32))):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=rate)
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if mask is not None:
        scores = scores.add_(mask.to(scores.dtype).log())
    return dropout(scores.softmax(-1), rate) @ value


def _has_varlen_kernel(query: Tensor) -> bool:
    """FlashAttention's terms: half precision on an NVIDIA GPU from Ampere on. It offers no dropout here."""
    if varlen_attn is None or not query.is_cuda:
        return False
    fits = query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] in (32, 64, 128)
    has_flash = fits and torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return has_flash and torch.cuda.get_device_capability(query.device)[0] >= 8
