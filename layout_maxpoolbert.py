"""Says where a batch's tokens lie in the packed matrix, and runs attention, which alone needs them in rows.

Shapes: N rows, W tokens a padded row, T real tokens.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

try:
    from .kernels_maxpoolbert import dropout, reuse_freed_blocks
except ImportError:
    from kernels_maxpoolbert import dropout, reuse_freed_blocks

varlen_attn: Any = None
with contextlib.suppress(ImportError):
    from torch.nn.attention.varlen import varlen_attn

# Starting one more attention group on a CPU costs about as much as this many attention scores.
_GROUP_COST = 60_000
_GROUP_SCORES = 2**21  # A group's scores stay within a CPU's cache.


def lay_out(mask: Tensor, heads: int, capacity: int | None = None) -> Layout:
    return _CpuLayout(mask, heads) if mask.is_cpu and not capacity else _AcceleratorLayout(mask, heads, capacity)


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


class _Mapping(NamedTuple):
    """Between a matrix and a larger one. Each way is the source of every row, and the rows that are gaps."""

    there: tuple[Tensor, Tensor]
    back: tuple[Tensor, Tensor]

    def spread(self, rows: Tensor) -> Tensor:
        return _Rearrange.apply(rows, self.there, self.back)

    def collect(self, rows: Tensor) -> Tensor:
        return _Rearrange.apply(rows, self.back, self.there)


def _to_slots(slots: Tensor, size: int, spare: int) -> _Mapping:
    """Puts row `i` of a matrix at `slots[i]` of a larger one, and takes it back with `spare` rows of zeros below."""
    index = slots.new_full((size,), -1).index_copy_(0, slots, torch.arange(len(slots), device=slots.device))
    gaps = torch.arange(len(slots), len(slots) + spare, device=slots.device)
    return _Mapping((index.clamp(min=0), (index < 0).nonzero()[:, 0]), (functional.pad(slots, (0, spare)), gaps))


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


class _CpuLayout:
    """Attends in groups of rows of similar length."""

    def __init__(self, mask: Tensor, heads: int) -> None:
        reuse_freed_blocks()
        self.heads, self.lengths = heads, mask.sum(1)
        self.first_tokens = self.lengths.cumsum(0) - self.lengths
        real = mask.flatten().nonzero()[:, 0]
        self.is_even = bool(self.lengths.min() == self.lengths.max())
        self.spare = 0 if self.is_even else _spare_rows(len(real))
        self.padded = None if len(real) == mask.numel() else _to_slots(real, mask.numel(), self.spare)
        widths, self.order = self.lengths.sort(descending=True, stable=True)
        self.groups = _group_by_length(widths.tolist(), heads)
        self.sizes = [rows for rows, _ in self.groups]
        self.key_masks = [  # [rows, 1, 1, width], or None for a group without padding
            torch.arange(width, device="cpu") < lengths[:, None, None, None] if lengths[-1] < width else None
            for lengths, (_, width) in zip(widths.split(self.sizes), self.groups, strict=True)
        ]

    @functools.cached_property
    def grouped(self) -> _Mapping:
        """From [T * heads, size] to each group's [rows, heads, width, size] in turn."""
        widths = self.lengths.new_tensor([width for rows, width in self.groups for _ in range(rows)])
        rank = self.order.argsort().repeat_interleave(self.lengths)  # [T]
        place = torch.arange(len(rank), device="cpu") - self.first_tokens.repeat_interleave(self.lengths)
        first_head = (widths.cumsum(0) - widths)[rank] * self.heads + place
        slots = first_head[:, None] + torch.arange(self.heads, device="cpu") * widths[rank, None]
        return _to_slots(slots.flatten(), int(widths.sum()) * self.heads, self.spare * self.heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rate: float, first_only: bool) -> Tensor:
        # Rows of one length need no regrouping, unless training would hold too many scores at once.
        if self.is_even and (len(self.groups) == 1 or not (rate or query.requires_grad)):
            return _attention_in_rows((query, key, value), len(self.lengths), self.heads, None, rate)
        size = key.shape[-1] // self.heads

        def by_group(part: Tensor) -> list[Tensor]:
            pieces = self.grouped.spread(part.view(-1, size)).split([n * self.heads * w for n, w in self.groups])
            return [piece.view(n, self.heads, w, size) for piece, (n, w) in zip(pieces, self.groups, strict=True)]

        queries = query[self.order].view(-1, self.heads, 1, size).split(self.sizes) if first_only else by_group(query)
        groups = zip(queries, by_group(key), by_group(value), self.key_masks, strict=True)
        context = torch.cat([_attention(*group, rate=rate).reshape(-1, size) for group in groups])
        if first_only:
            return context.view(len(query), -1)[self.order.argsort()]
        return self.grouped.collect(context).view(len(query), -1)


class _AcceleratorLayout:
    """Attends in one call, because launches cost more there than padded scores.

    It waits for the device once, to count the tokens. Given a `capacity` of at least that many, it does not wait at
    all, and padding fills the matrix up: no shape then depends on a value, as a CUDA graph requires.
    """

    spare = 0

    def __init__(self, mask: Tensor, heads: int, capacity: int | None) -> None:
        self.heads, (self.rows, self.width), self.lengths = heads, mask.shape, mask.sum(1)
        self.holds_padding, count = bool(capacity), capacity or int(self.lengths.sum())
        self.key_mask = mask[:, None, None] if capacity or count < mask.numel() else None
        self.padded, place = None, torch.arange(mask.numel(), device=mask.device)
        if count < mask.numel():
            order = (~mask).flatten().byte().argsort(stable=True)  # The real tokens come first.
            place = place.scatter(0, order, place)
            self.padded = _Mapping((place.clamp(max=count - 1), order[count:]), (order[:count], order[:0]))
        self.first_tokens = place[:: self.width]

    @functools.cached_property
    def bounds(self) -> Tensor:
        return functional.pad(self.lengths.cumsum(0), (1, 0)).int()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rate: float, first_only: bool) -> Tensor:
        size = key.shape[-1] // self.heads
        if self.padded and not (rate or first_only or self.holds_padding) and _has_varlen_kernel(query, size):
            parts = (part.view(-1, self.heads, size) for part in (query, key, value))
            return varlen_attn(*parts, self.bounds, self.bounds, self.width, self.width).flatten(1)
        if self.padded:
            query = query if first_only else self.padded.spread(query)
            key, value = self.padded.spread(key), self.padded.spread(value)
        context = _attention_in_rows((query, key, value), self.rows, self.heads, self.key_mask, rate)
        return self.padded.collect(context) if self.padded and not first_only else context


Layout = _CpuLayout | _AcceleratorLayout


def _attention_in_rows(parts: tuple[Tensor, ...], rows: int, heads: int, mask: Tensor | None, rate: float) -> Tensor:
    """The query, key and value each hold `rows` rows of one length."""
    hidden = parts[0].shape[-1]
    query, key, value = (part.view(rows, -1, heads, hidden // heads).transpose(1, 2) for part in parts)
    return _attention(query, key, value, mask, rate).transpose(1, 2).reshape(-1, hidden)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    # On a CPU, torch's attention has slow dropout masks, and a bf16 backward that takes up to five times as long.
    if not (query.is_cpu and (rate or (query.requires_grad and query.dtype != torch.float32))):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=rate)
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if mask is not None:
        scores = scores.add_(mask.to(scores.dtype).log())
    return dropout(scores.softmax(-1), rate) @ value


def _has_varlen_kernel(query: Tensor, head_size: int) -> bool:
    """FlashAttention's terms: half precision on an NVIDIA GPU from Ampere on. It offers no dropout here."""
    if varlen_attn is None or not query.is_cuda:
        return False
    fits = query.dtype in (torch.float16, torch.bfloat16) and head_size in (32, 64, 128)
    has_flash = fits and torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return has_flash and torch.cuda.get_device_capability(query.device)[0] >= 8
