"""Three jobs under `fuse`: a Swin block's shifted windows, an image pipeline from bytes, and a training step.

With a GPU it times each beside eager PyTorch and `torch.compile`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import tma_transpose as tt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 128 if DEVICE == "cuda" else 2


def shifted_windows(x: Tensor, window: int = 7) -> Tensor:
    batch, height, width, channels = x.shape
    x = torch.roll(x, (-(window // 2), -(window // 2)), (1, 2))
    x = x.view(batch, height // window, window, width // window, window, channels)
    return x.transpose(2, 3).reshape(-1, window * window, channels)


def from_bytes(images: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    planes = images.permute(0, 3, 1, 2).float()
    return planes.sub_(mean).mul_(deviation.reciprocal()).half().contiguous()


def gate(x: Tensor, bias: Tensor) -> Tensor:
    value, weight = (x + bias).chunk(2, -1)
    return (value * F.silu(weight)).mT.contiguous()


def step_through(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def step(x: Tensor, bias: Tensor, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(function(x, bias), (x, bias), gradient)[0]

    return step


def milliseconds(run: Callable[..., Any], inputs: list[Tensor]) -> float:
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    for repeat in range(23):
        if repeat == 3:
            start.record()
        run(*inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 20


def compare(function: Callable[..., Tensor], inputs: list[Tensor], around: Callable[..., Any] = lambda f: f) -> None:
    fused, eager = around(tt.fuse(function, strict=True)), around(function)
    torch.testing.assert_close(fused(*inputs), eager(*inputs), rtol=3e-2, atol=3e-2)
    print(f"{function.__name__}: the same values as eager")
    if DEVICE == "cuda":
        times = (milliseconds(run, inputs) for run in (fused, eager, around(torch.compile(function))))
        print("  {:.2f} ms fused, {:.2f} in eager, and {:.2f} compiled".format(*times))


if __name__ == "__main__":
    with torch.device(DEVICE):
        features = torch.randn(4 * BATCH, 56, 56, 96, dtype=torch.float16)
        images = torch.randint(256, (8 * BATCH, 224, 224, 3), dtype=torch.uint8)
        statistics = torch.tensor([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]]).view(2, 3, 1, 1)
        x, bias = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((128 * BATCH, 16384), 16384))
        gradient = torch.randn(8192, 128 * BATCH, dtype=torch.bfloat16)
    compare(shifted_windows, [features])
    compare(from_bytes, [images, *statistics])
    compare(gate, [x, bias, gradient], step_through)
