"""Calls a function once, eagerly, and lists the kernels that `fuse` would launch in its place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import InvalidParams, KernelFault, SetupError, Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fusing.capture.following import Follower
from tma_transpose.pytorch.fusing.planners import Inspector
from tma_transpose.pytorch.fusing.recording.trees import mapped
from tma_transpose.runtime.signature import PLAIN_TYPES, is_lazy, laid_out_copy


class _Computed(torch.autograd.Function):
    """Gives a tensor a place in a graph, and changes neither its values nor its strides."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        return None, None


def inspect_function(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    params: TransposeParams | None,
    is_strict: bool,
    check: Callable[[Analysis], object],
) -> Inspector:
    """It works on copies of the tensors, which may be on any device. `check` may refuse a kernel."""
    inspector, copies = Inspector(params, is_strict, check), dict[int, Tensor]()

    def copied(x: Tensor) -> Tensor:
        if type(x) in PLAIN_TYPES and not (x.is_meta or x.is_sparse or is_lazy(x)) and id(x) not in copies:
            copy = copies[id(x)] = laid_out_copy(x).requires_grad_(x.requires_grad and x.is_leaf)
            if not x.is_leaf:  # which may be written in place
                copies[id(x)] = _Computed.apply(copy, torch.empty(0, requires_grad=True))
        return copies.get(id(x), x)

    try:
        Follower(fn, inspector).follow(mapped(Tensor, copied, list(inputs)), {}, inspector.refusals)
    except RuntimeError as error:
        if not inspector.refusals:  # else it may be only that a meta tensor has no values
            raise
        if "meta" not in str(error).lower():
            inspector.refusals[:] = [Unsupported(str(error))]
    for refusal in inspector.refusals:
        if isinstance(refusal, InvalidParams | KernelFault | SetupError):
            raise refusal
    return inspector
