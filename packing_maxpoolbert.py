"""Runs a BERT-shaped backbone on real tokens only, through the backbone's own modules.

All tokens of a batch form one [T, hidden] matrix. Shapes: N rows, W tokens a padded row, T real tokens.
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
    from .kernels_maxpoolbert import fast_kernels, recomputing
    from .layout_maxpoolbert import Layout
except ImportError:
    from kernels_maxpoolbert import fast_kernels, recomputing
    from layout_maxpoolbert import Layout

_PIECE_ROWS = 1024  # Pieces of this size stay within a CPU's cache, and the allocator reuses their memory.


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


class PackedBatch:
    """One pass over a batch. With `first_only`, the last layer computes, and every layer yields, first tokens alone."""

    def __init__(self, mask: Tensor, layout: Layout, first_only: bool) -> None:
        self.device, self.shape, self.first_only = mask.device, mask.shape, first_only
        self.layout = layout
        self.padded, self.first_tokens = self.layout.padded, self.layout.first_tokens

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
        states = functional.pad(states, (0, 0, 0, self.layout.spare)) if known else states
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
        with fast_kernels(self.device, 0, 0, backbone.training):
            states = backbone.embeddings(**inputs).flatten(0, 1)
            return backbone.embeddings_project(states) if hasattr(backbone, "embeddings_project") else states

    def _layer(self, layer: _Layer, states: Tensor, first_only: bool, checkpoints: bool) -> Tensor:
        kernels = fast_kernels(self.device, len(states), states.shape[1], layer.output_dropout.training)
        # Autocast would make, and keep for backward, one copy for each of the three projections.
        autocast = self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type)
        source = states.to(torch.get_autocast_dtype(self.device.type)) if autocast else states
        with kernels:
            query = layer.query(source[self.first_tokens] if first_only else source)
            key, value = layer.key(source), layer.value(source)
        rate = layer.score_dropout.p if layer.score_dropout.training else 0.0
        context = self.layout.attend(query, key, value, rate, first_only)
        del query, key, value
        states = states[self.first_tokens] if first_only else states

        def token_by_token(rows: Tensor, context: Tensor) -> Tensor:
            with kernels:
                update = layer.mix_dropout(layer.mix(context)) if layer.mix_dropout else layer.mix(context)
            rows = layer.attention_norm(update + rows)
            with kernels:
                expanded = layer.expand(rows)
                activated = layer.activation(expanded)
                # In float32 this is a fifth of what a layer keeps. Checkpointing keeps none of it anyway.
                saves_memory = expanded.dtype == torch.float32 and expanded.requires_grad and not checkpoints
                with recomputing(activated, layer.activation, expanded) if saves_memory else contextlib.nullcontext():
                    update = layer.contract(activated)
                update = layer.output_dropout(update)
            return layer.output_norm(update + rows)

        if self.device.type != "cpu" or torch.is_grad_enabled() or len(states) <= _PIECE_ROWS:
            return token_by_token(states, context)
        return torch.cat([*map(token_by_token, states.split(_PIECE_ROWS), context.split(_PIECE_ROWS))])
