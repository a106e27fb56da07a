"""What `out=` must be, checked before anything is written."""

import torch
from torch import Tensor

from tma_transpose.ir.problem import overlaps_itself
from tma_transpose.pytorch.portable import is_dtensor, require_tensor


def check_out(x: Tensor, dims: list[int], out: Tensor, pad: bool, dtype: torch.dtype, name: str = "out") -> None:
    require_tensor(out, name)
    if pad:
        raise ValueError("pad=True sets the strides of a new output, and out= has its own. Give one of them.")
    if is_dtensor(x) or is_dtensor(out):
        raise ValueError("out= does not take a DTensor. Pass the local shards.")
    for what, found, wanted in (
        ("shape", tuple(out.shape), tuple(x.shape[dim] for dim in dims)),
        ("dtype", out.dtype, dtype),
        ("device", out.device, x.device),
    ):
        if found != wanted:
            raise ValueError(f"{name} has {what} {found}, and the result has {wanted}")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise ValueError("out= has no gradient, and a tensor requires one. Drop out=, or use torch.no_grad().")


def refuse_overlap(out: Tensor, name: str = "out") -> None:
    if out.numel() and overlaps_itself(out.shape, out.stride()):
        raise ValueError(f"{name} has strides {out.stride()}, under which its elements may share memory")
