"""Linear layers through oneDNN, on the processors where PyTorch's default runs at half width.

PyTorch multiplies float32 matrices with MKL, which keeps to 256-bit vectors on AMD's processors.
oneDNN, which PyTorch also ships, uses AVX-512 there. The choice follows the processor's make and
never a timing, so that one machine always gives the same bits.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.lora import LoraLinear

_MIN_MULTIPLICATIONS = 2_000_000  # below this, oneDNN's set-up costs more than it saves


@cache
def onednn_is_faster() -> bool:
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
        and product_works()
    )


def product_works() -> bool:
    """Test the private operator, since a new PyTorch may drop it or change its arguments."""
    try:
        one = torch.ones(1, 1, device="cpu")
        return _product(2 * one, 3 * one, one[0]).item() == 7
    except (AttributeError, RuntimeError, TypeError):
        return False


def _product(rows: Tensor, columns: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute rows @ columns.T + bias."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, columns, bias, "none", [], "")  # noqa: SLF001
    return product


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        gradient = gradient.contiguous()
        rows = gradient.flatten(0, -2)
        return (
            _product(gradient, weight.t()) if wants_x else None,
            _weight_gradient(rows, x.flatten(0, -2)) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    # oneDNN copies its first operand when that is transposed, so the narrower one goes first.
    if gradient.shape[1] > x.shape[1]:
        return _product(x.t(), gradient.t()).t()
    return _product(gradient.t(), x.t())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear`, through oneDNN where that is faster."""
    if (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() * len(weight) >= _MIN_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster()
    ):
        product: Tensor = OneDnnProduct.apply(x.contiguous(), weight, bias)
        return product
    return functional.linear(x, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
        elif type(module) is LoraLinear:
            module.product = linear
