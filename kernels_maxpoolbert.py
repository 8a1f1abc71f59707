"""Cheaper forms of the functions that dominate an encoder's time and memory on a CPU."""

from __future__ import annotations

import contextlib
import functools
import platform
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 2**16
# oneDNN compiles a kernel for each new shape. Below this many multiplications in a projection, that is not repaid.
_SMALLEST_PRODUCT = 3_000_000
# With AVX2, oneDNN leads only for few rows, and by too little in a narrow layer to repay its slower call.
_MOST_AVX2_ROWS, _LEAST_AVX2_WIDTH = 256, 768


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`functional.dropout`. On a CPU it cuts four independent 16-bit draws from each random integer."""
    dropped_levels = round(p * _LEVELS)
    if not training or input.device.type != "cpu" or not 0 < dropped_levels < _LEVELS:
        return functional.dropout(input, p, training, inplace)
    bits = input.new_empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
    # Comparing in place and storing bytes keeps to torch's vectorised loops; its bool kernels are scalar.
    keep = draws.ge_(dropped_levels - _LEVELS // 2).to(torch.uint8)
    return (input * keep).mul_(_LEVELS / (_LEVELS - dropped_levels))


class _Maximum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        return torch.maximum(first, second)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        first, second = ctx.saved_tensors
        to_first = gradient * (first - second).sign().add(1).mul(0.5)  # A tie is shared, as torch does it.
        return to_first, gradient - to_first


def maximum(first: Tensor, second: Tensor) -> Tensor:
    """`torch.maximum`, whose own backward uses those scalar bool kernels."""
    return (_Maximum.apply if second.is_cpu and second.requires_grad else torch.maximum)(first, second)


def recomputing(result: Tensor, function: Callable[[Tensor], Tensor], source: Tensor) -> Any:
    """A context in which backward keeps `source` in place of `result`, which is `function(source)`."""
    known = weakref.ref(result)
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: None if tensor is known() else tensor.detach(),
        lambda kept: function(source) if kept is None else kept,
    )


@functools.cache
def reuse_freed_blocks() -> None:
    """Frees one large block that was never touched, which spares later layers their page faults.

    glibc keeps as much free memory as twice the largest block that it has freed, up to 64 MB (see `man mallopt`).
    Packed batches free only small blocks, so each layer would hand its memory back to the kernel.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _onednn_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@functools.cache
def amd_vectors() -> str | None:
    """The vector instructions of an AMD CPU on which oneDNN works. With AVX-512, torch's MKL uses half of each vector.

    The answer depends on the hardware and the torch build, never on a timing, so that seeds repeat. The operator has
    a private name: a torch where it is gone, or gives other results, gets the default kernel.
    """
    try:
        cpu = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else platform.processor()
        if "AuthenticAMD" not in cpu:
            return None
        torch.is_autocast_enabled("cpu")  # `linear` asks this, and torch before 2.4 raises.
        square = torch.arange(9, dtype=torch.float32, device="cpu").view(3, 3)
        agrees = all(
            torch.equal(_onednn_product(left, right, square[0]), functional.linear(left, right, square[0]))
            for left in (square, square.t())
            for right in (square, square.t())
        )
        return torch.backends.cpu.get_cpu_capability() if agrees else None
    except Exception:
        return None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return _onednn_product(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            linear(gradient, weight.t()) if needs_input else None,
            linear(rows.t(), input.reshape(-1, input.shape[-1]).t()) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, by the fastest float32 kernel that torch has for this CPU."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and input.dtype == weight.dtype == torch.float32
    if not (is_plain and input.numel() and _wants_onednn(input.device, input.shape[:-1].numel(), min(weight.shape))):
        return functional.linear(input, weight, bias)
    if torch.is_grad_enabled():
        return _OneDnnLinear.apply(input, weight, bias)
    return _onednn_product(input, weight, bias)


def _wants_onednn(device: torch.device, rows: int, width: int) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.enabled:
        return False
    suits_avx2 = rows <= _MOST_AVX2_ROWS and width >= _LEAST_AVX2_WIDTH and not torch.is_grad_enabled()
    leads = amd_vectors() == "AVX512" or (amd_vectors() == "AVX2" and suits_avx2)
    return leads and not torch.is_autocast_enabled("cpu")


class _FastKernels(TorchFunctionMode):
    replacements: dict[Any, Callable[..., Tensor]] = {functional.linear: linear, functional.dropout: dropout}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(func, func)(*args, **(kwargs or {}))


def fast_kernels(device: torch.device, rows: int, width: int, training: bool) -> contextlib.AbstractContextManager[Any]:
    """A context in which modules use this file's kernels. They are called as usual, so hooks and LoRA keep working."""
    for_dropout = training and device.type == "cpu"
    for_products = rows * width**2 >= _SMALLEST_PRODUCT and _wants_onednn(device, rows, width)
    return _FastKernels() if for_dropout or for_products else contextlib.nullcontext()
