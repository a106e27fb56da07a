"""An fp8 linear layer's products, from one cast of each tensor, with a scale that the caller chooses.

`torch._scaled_mm` wants a row-major left operand and a column-major right one, so the forward product and the
weight's gradient need the activations in both layouts.
"""

import torch

import tma_transpose as tt

FP8 = torch.float8_e4m3fn
device, size = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 64)


def quantized(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Both layouts, and the factor that undoes the scale."""
    scale = torch.finfo(FP8).max / x.abs().max().float()
    return *tt.cast_transpose(x, FP8, scale), 1 / scale


x, weight, gradient = (torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(3))
x8, x8_transposed, x_unscale = quantized(x)
weight8, _, weight_unscale = quantized(weight)
_, gradient8_transposed, gradient_unscale = quantized(gradient)

output = torch._scaled_mm(x8, weight8.T, x_unscale, weight_unscale, out_dtype=torch.float32)
update = torch._scaled_mm(gradient8_transposed, x8_transposed.T, gradient_unscale, x_unscale, out_dtype=torch.float32)

for name, found, exact in (("output", output, x @ weight.T), ("weight gradient", update, gradient.T @ x)):
    print(f"{name}: relative error {(found - exact).norm() / exact.norm():.3f}")
