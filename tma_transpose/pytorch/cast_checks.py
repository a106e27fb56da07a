"""Refuses bad arguments of `cast_transpose`, by name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.pytorch.out_checks import check_out
from tma_transpose.pytorch.portable import is_dtensor

FLOATS = {getattr(torch, name) for name, dtype in DTYPES.items() if dtype.kind == "float"}


def check_dtypes(x: Tensor, dtype: torch.dtype) -> None:
    if x.dim() < 2 or x.dtype not in FLOATS or dtype not in FLOATS:
        raise ValueError(
            "cast_transpose casts a floating-point tensor of 2 or more dimensions to a floating-point dtype, "
            f"each with one number in an element, and got {x.dtype} of shape {tuple(x.shape)} to {dtype}"
        )


def both_orders(x: Tensor) -> tuple[list[int], list[int]]:
    same = list(range(x.dim()))
    return same, [*same[:-2], same[-1], same[-2]]


def check_scale(x: Tensor, scale: Tensor) -> None:
    if scale.device != x.device and (scale.dim() or scale.device.type != "cpu"):
        raise ValueError(f"scale is on {scale.device}, and x is on {x.device}")
    if scale.dtype not in FLOATS:
        raise ValueError(f"scale must be a floating-point tensor, not {scale.dtype}")
    pairs = zip(reversed(scale.shape), reversed(x.shape), strict=False)
    if scale.dim() > x.dim() or not all(size == 1 or size == wanted for size, wanted in pairs):
        raise ValueError(f"scale has shape {tuple(scale.shape)}, which does not broadcast to {tuple(x.shape)}")


def check_amax(x: Tensor, amax: Tensor) -> None:
    if not isinstance(amax, Tensor) or is_dtensor(amax):
        raise ValueError(f"amax must be a float32 tensor of one element, not a {type(amax).__name__}")
    if amax.dtype != torch.float32 or amax.numel() != 1:
        raise ValueError(f"amax must be a float32 tensor of one element, not {amax.dtype} of shape {tuple(amax.shape)}")
    if amax.device != x.device:
        raise ValueError(f"amax is on {amax.device}, and x is on {x.device}")


def check_pair(x: Tensor, dtype: torch.dtype, out: Sequence[Tensor], pad: bool) -> None:
    if not isinstance(out, tuple | list) or len(out) != 2 or not all(isinstance(one, Tensor) for one in out):
        raise ValueError("out must be a pair of tensors: the cast, and its transpose")
    for place, dims in enumerate(both_orders(x)):
        check_out(x, dims, out[place], pad, dtype, f"out[{place}]")
