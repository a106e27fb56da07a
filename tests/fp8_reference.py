"""A layer's three products from the reference casts of quantizing.py, in float64."""

import torch
from quantizing import reference
from support import FP8

RECIPES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ((1, 128), (128, 128))}


def rounded(x, block, dtype=FP8):
    """The values that a GEMM sees of x, whose rows it sums along."""
    data, scale, _, _ = reference(x, block, dtype, layouts="plain", power_of_two=True)
    for axis, extent in enumerate(() if isinstance(block, str) else block):
        scale = scale.repeat_interleave(extent, axis).narrow(axis, 0, x.shape[axis])
    return data.double() * scale.double()


def products(x, weight, gradient, recipe, is_grouped=False):
    """The output, and the gradients of x and of the weight."""
    block, of_weight = RECIPES[recipe]
    dtype = torch.float8_e5m2 if recipe == "tensor" and not is_grouped else FP8
    return (
        rounded(x, block) @ rounded(weight, of_weight).T,
        rounded(gradient, block, dtype) @ rounded(weight.T, of_weight).T,
        rounded(gradient.T, block, dtype) @ rounded(x.T, block).T,
    )


def assert_near(found, expected, share=0.005):
    """bfloat16 rounds by 0.2% on average. Leaving out a cast to fp8 would be off by 2.5% or more."""
    assert found.shape == expected.shape
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert (found - expected).norm() <= share * expected.norm(), float((found - expected).norm() / expected.norm())


def uneven(*shape, device, dtype=torch.bfloat16):
    """Its rows and columns differ in size, so that a wrong scale shows."""
    sizes = torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    return (torch.randn(shape) * sizes / 8).to(device, dtype).requires_grad_()
