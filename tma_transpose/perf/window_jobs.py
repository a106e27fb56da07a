"""Jobs from real models whose pads, joins, rolls and steps come to more than strides. They permute by themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

BLOCK, NIBBLES, LETTERBOX = 128, 8, 80
NHWC = 0, 2, 3, 1


def _interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.transpose(1, 2)
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(3).contiguous()


def _class_token(x: Tensor, token: Tensor, position: Tensor) -> Tensor:
    return torch.cat([token.expand(len(x), 1, -1), x.flatten(2).transpose(1, 2)], 1) + position


def _focus(x: Tensor) -> Tensor:
    return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def _cross_scan(x: Tensor) -> Tensor:
    forwards = torch.stack([x.flatten(2), x.transpose(2, 3).flatten(2)], 1)
    return torch.cat([forwards, forwards.flip(3)], 1)


def _bgr_letterbox(x: Tensor) -> Tensor:
    return pad(x.flip(3).permute(0, 3, 1, 2).half() / 255, (0, 0, LETTERBOX, LETTERBOX), value=0.45).contiguous()


def _unpack_int4(words: Tensor, scales: Tensor) -> Tensor:
    weights = torch.stack([words >> 4 * place & 15 for place in range(NIBBLES)], 2).flatten(1).half() - 8
    return (weights * scales.repeat_interleave(BLOCK, 0)).T.contiguous()


def _dequantize_blocks(data: Tensor, scales: Tensor) -> Tensor:
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return (data.float() * spread).bfloat16().T.contiguous()


def _relative_shift(x: Tensor) -> Tensor:
    *batch, queries, keys = x.shape
    return pad(x, (1, 0)).view(*batch, keys + 1, queries)[..., 1:, :].reshape(x.shape).contiguous()


def _no_others(_: Tensor) -> list[Any]:
    return []


# Each with the shapes of its other inputs, from the first. A dtype after a shape replaces that of the first.
WINDOW_JOBS: dict[str, tuple[Callable[..., Tensor], Callable[[Tensor], list[Any]]]] = {
    "interleaved_rope": (_interleaved_rope, lambda x: [(x.shape[1], x.shape[3] // 2)] * 2),
    "planes_to_rgb": (lambda *planes: torch.stack(planes, -1), lambda x: [x.shape] * 2),
    "same_padding_to_nhwc": (lambda x: pad(x, (0, 1, 0, 1)).permute(NHWC).contiguous(), _no_others),
    "class_token": (_class_token, lambda x: [(1, 1, x.shape[1]), (1, x[0, 0].numel() + 1, x.shape[1])]),
    "causal_pad": (lambda x: pad(x.transpose(1, 2), (3, 0)).contiguous(), _no_others),
    "focus": (_focus, _no_others),
    "cross_scan": (_cross_scan, _no_others),
    "im2col": (lambda x: x.unfold(2, 3, 1).unfold(3, 3, 1).movedim(1, 3).contiguous(), _no_others),
    "fftshift": (lambda x: x.roll((len(x) // 2, x.shape[1] // 2), (0, 1)).T.contiguous(), _no_others),
    "bgr_letterbox": (_bgr_letterbox, _no_others),
    "unpack_int4": (_unpack_int4, lambda x: [(len(x) // BLOCK, x.shape[1] * NIBBLES, torch.float16)]),
    "dequantize_blocks": (_dequantize_blocks, lambda x: [(len(x) // BLOCK, x.shape[1] // BLOCK, torch.float32)]),
    "relative_shift": (_relative_shift, _no_others),
    "reflect_pad": (lambda x: pad(x, (1, 1, 1, 1), "reflect").permute(NHWC).contiguous(), _no_others),
    "upsample_and_skip": (
        lambda x, skip: torch.cat([interpolate(x, scale_factor=2.0), skip], 1).permute(NHWC).contiguous(),
        lambda x: [(len(x), x.shape[1] // 2, 2 * x.shape[2], 2 * x.shape[3])],
    ),
    "padded_tiny_matrices": (lambda x: pad(x, (0, 1, 0, 1)).mT.contiguous(), _no_others),
}
