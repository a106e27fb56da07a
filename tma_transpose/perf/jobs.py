"""Layout jobs from real models, as their users write them. Each takes P, which permutes into a contiguous result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PATCH, WINDOW, TOKEN_UNIT = 16, 8, 128


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _pixel_shuffle_relu(_: Any, x: Tensor) -> list[Tensor]:
    batch, channels, height, width = x.shape
    split = x.relu().view(batch, channels // 4, 2, 2, height, width)
    return [split.permute(0, 1, 4, 2, 5, 3).reshape(batch, channels // 4, 2 * height, 2 * width)]


def _patchify(_: Any, x: Tensor) -> list[Tensor]:
    batch, channels, height, width = x.shape
    split = x.view(batch, channels, height // PATCH, PATCH, width // PATCH, PATCH)
    return [split.permute(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * PATCH**2).bfloat16()]


def _windows(_: Any, x: Tensor) -> list[Tensor]:
    batch, height, width, channels = x.shape
    split = x.view(batch, height // WINDOW, WINDOW, width // WINDOW, WINDOW, channels)
    return [split.transpose(2, 3).reshape(-1, WINDOW**2, channels)]


def _rope(_: Any, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return [(x * cos + torch.cat([-high, low], -1) * sin).contiguous()]


def _angles(x: Tensor) -> list[Tensor]:
    angles = torch.randn(x.shape[1], x.shape[-1], dtype=x.dtype, device=x.device)
    return [angles.cos(), angles.sin()]


def _statistics(x: Tensor) -> list[Tensor]:
    return [torch.rand(x.shape[-1], 1, 1, dtype=torch.float16, device=x.device) * 20 + base for base in (110, 50)]


# Each with what makes its other inputs from the first, if it has any.
JOBS: dict[str, tuple[Callable[..., list[Tensor]], Callable[[Tensor], list[Tensor]] | None]] = {
    "upcast": (lambda P, x: [P(x.float())], None),
    "scale": (lambda P, x: [P(x * 0.5)], None),
    "add": (lambda P, x, y: [P(x + y)], lambda x: [torch.randn_like(x)]),
    "bias_relu": (lambda P, x, bias: [(P(x) + bias).relu()], lambda x: [x.new_empty(x.shape[1]).normal_()]),
    "image_normalize": (lambda P, x, mean, deviation: [(P(x).half() - mean) / deviation], _statistics),
    "image_to_bytes": (lambda P, x: [P((x * 255).clamp(0, 255).to(torch.uint8))], None),
    "pixel_shuffle": (lambda _, x: [functional.pixel_shuffle(x, 2)], None),
    "pixel_shuffle_relu": (_pixel_shuffle_relu, None),
    "patchify": (_patchify, None),
    "windows": (_windows, None),
    "shifted_windows": (lambda P, x: _windows(P, x.roll((-WINDOW // 2, -WINDOW // 2), (1, 2))), None),
    "swiglu": (lambda P, x: [P(swiglu(x))], None),
    "rope": (_rope, _angles),
    "qkv_split": (lambda _, x: [part.transpose(1, 2).contiguous() for part in x.unbind(2)], None),
    "pad_tokens": (lambda P, x: [P(functional.pad(x, (0, 0, 0, -x.shape[-2] % TOKEN_UNIT)))], None),
    "grey_to_rgb": (lambda P, x: [P(x.expand(-1, 3, -1, -1))], None),
    "conjugate": (lambda P, x: [P(x.conj()).resolve_conj()], None),
}
