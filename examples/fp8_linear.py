"""A linear layer whose three products, forward and backward, are in fp8.

Each tensor is quantized once, in both layouts, and the results go to `F.scaled_mm` as they are. It trains a small
model with each recipe that an H100 multiplies. With a GPU it also times one layer's step.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.perf.quantize_peers import in_torch

# The blocks of the activations and gradients, and of the weight.
RECIPES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "blockwise": ((1, 128), (128, 128))}
SCALINGS = {
    "tensor": F.ScalingType.TensorWise,
    "row": F.ScalingType.RowWise,
    (1, 128): F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
}
TOKEN_UNIT = 128  # the weight's gradient sums over tokens, and its GEMM wants whole blocks of them
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def product(a: Tensor, a_scale: Tensor, a_block: Any, b: Tensor, b_scale: Tensor, b_block: Any) -> Tensor:
    """`a @ b.T`. Only views are taken."""
    if not a.is_cuda:  # which has no such GEMM
        return (dequantized(a, a_scale) @ dequantized(b, b_scale).T).bfloat16()
    if b_block == "row":
        b_scale = b_scale.T
    elif b_block == (128, 128):  # transposed, and with its padding
        b_scale = b_scale.as_strided((b_scale.stride(0), len(b_scale)), (1, b_scale.stride(0)))
    return F.scaled_mm(a, b.T, a_scale, SCALINGS[a_block], b_scale, SCALINGS[b_block], output_dtype=torch.bfloat16)


def dequantized(data: Tensor, scale: Tensor) -> Tensor:
    """Along each axis there is one scale, one for each element, or one for each 128."""
    for axis, size in enumerate(data.shape):
        if 1 < scale.shape[axis] < size:
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
    return data.float() * scale


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: str, quantize: Callable[..., Any]) -> Tensor:
        ctx.quantize, ctx.blocks = quantize, RECIPES[recipe]
        block, weight_block = ctx.blocks
        x8, w8 = quantize(x, block, pad_to=TOKEN_UNIT), quantize(weight, weight_block)
        ctx.save_for_backward(x8.data_t, x8.scale_t, w8.data_t, w8.scale_t)
        return product(x8.data, x8.scale, block, w8.data, w8.scale, weight_block)[: len(x)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (block, weight_block), (x_t, x_scale_t, w_t, w_scale_t) = ctx.blocks, ctx.saved_tensors
        g8 = ctx.quantize(gradient, block, pad_to=TOKEN_UNIT)
        of_x = product(g8.data, g8.scale, block, w_t, w_scale_t, weight_block)[: len(gradient)]
        return of_x, product(g8.data_t, g8.scale_t, block, x_t, x_scale_t, block), None, None


class Linear(nn.Linear):
    """Its recipe is one of RECIPES, or "bfloat16"."""

    def __init__(self, inputs: int, outputs: int, recipe: str, quantize: Callable[..., Any] = tt.quantize) -> None:
        super().__init__(inputs, outputs, bias=False, device=DEVICE)
        self.recipe, self.quantize = recipe, quantize

    def forward(self, x: Tensor) -> Tensor:
        x, weight = x.bfloat16(), self.weight.bfloat16()
        if self.recipe == "bfloat16":
            return x @ weight.T
        return Fp8Product.apply(x.flatten(0, -2), weight, self.recipe, self.quantize).unflatten(0, x.shape[:-1])


def final_loss(recipe: str, steps: int = 300) -> float:
    """A perceptron learns a teacher's classes. A width of 640 has five blocks, so its scales are padded."""
    torch.manual_seed(0)
    width, tokens = (640, 1024) if DEVICE == "cuda" else (128, 150)
    teacher = torch.randn(128, 128, device=DEVICE)
    model = nn.Sequential(Linear(128, width, recipe), nn.GELU(), Linear(width, 128, recipe))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(steps):
        x = torch.randn(tokens, 128, device=DEVICE)
        loss = F.cross_entropy(model(x).float(), (x @ teacher).argmax(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses[-30:]).mean().item()


def step_milliseconds(layers: list[Linear], tokens: int = 16384) -> list[float]:
    """Forward and backward. The layers take turns."""
    x = torch.randn(tokens, layers[0].in_features, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    gradient = torch.randn(tokens, layers[0].out_features, device=DEVICE, dtype=torch.bfloat16)

    def timed(layer: Linear) -> float:
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        for step in range(12):
            if step == 2:
                start.record()
            torch.autograd.grad(layer(x), (x, layer.weight), gradient)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 10

    return list(map(statistics.median, zip(*([*map(timed, layers)] for _ in range(5)), strict=True)))


compiled = torch.compile(in_torch, dynamic=False, fullgraph=True)


def by_the_compiler(x: Tensor, block: Any, pad_to: int = 1) -> tt.Quantized:
    x = F.pad(x, (0, 0, 0, -len(x) % pad_to)) if len(x) % pad_to else x
    return tt.Quantized(*compiled(x.detach(), block if isinstance(block, str) else "{}x{}".format(*block)))


if __name__ == "__main__":
    for name in ("bfloat16", *RECIPES):
        print(f"{name}: loss {final_loss(name):.4f} after 300 steps")
    for name in RECIPES if DEVICE == "cuda" else ():
        sized = partial(Linear, 4096, 4096)
        times = step_milliseconds(
            [layer.bfloat16() for layer in (sized(name), sized(name, by_the_compiler), sized("bfloat16"))]
        )
        print(
            "{}: a step takes {:.2f} ms, {:.2f} quantized by torch.compile, and {:.2f} in bfloat16".format(name, *times)
        )
