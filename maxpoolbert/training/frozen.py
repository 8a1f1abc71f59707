"""Freezes a backbone's lower layers, and computes them once a row."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from layout_maxpoolbert import lay_out
from maxpoolbert.forward import input_batches
from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.sharing import shared
from packing_maxpoolbert import PackedBatch, packable_layers

# A fixed size, not a share of the free memory, so that a seed repeats. A larger set recomputes its layers at each step.
_BUDGET_BYTES = 2e9


def most_frozen_layers(model: Any) -> int:
    """The layers below those that the head pools. It is 0 where layers are no plain list, as ALBERT's shared one."""
    return max(0, len(_layers(model.backbone)) - model.config.layers_read)


def freeze_lower_layers(backbone: Any, count: int) -> None:
    """Only the layers above the first `count` learn. Those below lose their dropout, so their states are fixed."""
    layers = _layers(backbone)
    # A weight that all layers share, such as MPNet's position bias, would make backward run through every layer.
    for weights in set(backbone.parameters()) - set(layers[count:].parameters()):
        weights.requires_grad_(False)
    for module in [*getattr(backbone, "embeddings", nn.Identity()).modules(), *layers[:count].modules()]:
        if isinstance(module, nn.Dropout):
            module.p = 0


def frozen_digest(backbone: nn.Module) -> bytes:
    digest = hashlib.sha256()
    for weights in backbone.parameters():
        if not weights.requires_grad:
            digest.update(weights.cpu().view(torch.uint8).numpy())
    return digest.digest()


def _layers(backbone: Any) -> nn.ModuleList:
    depth = backbone.config.num_hidden_layers
    lists = (module for module in backbone.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    return next(lists, nn.ModuleList())


@dataclass(repr=False)
class KnownStates:
    """What a model's `known_states` calls: the output of the first `count` layers, by each window's tokens."""

    count: int
    dtype: torch.dtype
    weights: bytes  # The `frozen_digest` that they hold for.
    by_window: dict[bytes, Tensor] = field(default_factory=dict)

    def __call__(self, inputs: Mapping[str, Tensor], mask: Tensor) -> tuple[int, Tensor] | None:
        keys = _window_keys(inputs, mask)
        if not all(key in self.by_window for key in keys):
            return None
        return self.count, torch.cat([self.by_window[key] for key in keys]).to(mask.device, self.dtype)


def compute_frozen_layers(model: Any, count: int, rows: Sequence[TokenRow], *, progress: bool) -> KnownStates | None:
    """Call it under the autocast of training. None if the backbone has no packed path, or the rows are too many."""
    device = model.device.type
    kept_as = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    size = sum(len(row["input_ids"]) for row in rows) * model.config.hidden_size * kept_as.itemsize
    layers = packable_layers(model.backbone)
    if not count or not layers or size > _BUDGET_BYTES:
        return None

    weights = frozen_digest(model.backbone)

    @torch.no_grad()
    def compute() -> KnownStates:
        known = KnownStates(count, model.dtype, weights)
        for _, batch in input_batches(model, rows, progress="Frozen layers" if progress else None):
            mask = batch.pop("attention_mask")
            inputs, windows = model.split_into_windows(batch, mask)
            layout = lay_out(windows.mask, model.config.backbone_config.num_attention_heads)
            packed = PackedBatch(windows.mask, layout, first_only=False)
            *_, states = packed.run(model.backbone, layers[:count], inputs)
            pieces = states.to("cpu", kept_as).split([*layout.lengths.tolist(), layout.spare])
            known.by_window.update(zip(_window_keys(inputs, windows.mask), pieces[:-1], strict=True))
        return known

    def key() -> tuple[Any, ...]:
        return weights, count, kept_as, model.window_size, tuple(row["input_ids"].tobytes() for row in rows)

    return shared("frozen layers", key, compute)


def _window_keys(inputs: Mapping[str, Tensor], mask: Tensor) -> list[bytes]:
    places = torch.arange(mask.shape[1], device=mask.device).expand(mask.shape)
    tokens = torch.stack([places, *(inputs[name].long() for name in sorted(inputs))], -1).cpu().numpy()
    return [row[real].tobytes() for row, real in zip(tokens, mask.cpu().numpy(), strict=True)]
