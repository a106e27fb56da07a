"""Calls a function once, eagerly, and lists the kernels that `fuse` would launch in its place."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tma_transpose.errors import InvalidParams, KernelFault, SetupError
from tma_transpose.ir.analysis import Analysis
from tma_transpose.pytorch.fusing.capture.following import Follower
from tma_transpose.pytorch.fusing.planners import Inspector
from tma_transpose.pytorch.fusing.recording.trees import mapped
from tma_transpose.runtime.signature import PLAIN_TYPES, is_lazy, laid_out_copy


def inspect_function(
    fn: Callable[..., Any], inputs: Sequence[Any], is_strict: bool, check: Callable[[Analysis], object]
) -> Inspector:
    """It works on copies of the tensors, which may be on any device. `check` may refuse a kernel."""
    inspector, copies = Inspector(is_strict, check), dict[int, Tensor]()

    def copied(x: Tensor) -> Tensor:
        if type(x) in PLAIN_TYPES and not (x.is_meta or x.is_sparse or is_lazy(x)) and id(x) not in copies:
            copies[id(x)] = laid_out_copy(x).requires_grad_(x.requires_grad)
        return copies.get(id(x), x)

    try:
        Follower(fn, inspector).follow(mapped(Tensor, copied, list(inputs)), {}, inspector.refusals)
    except RuntimeError:
        if not inspector.refusals:  # else it may be only that a meta tensor has no values
            raise
    for refusal in inspector.refusals:
        if isinstance(refusal, InvalidParams | KernelFault | SetupError):
            raise refusal
    return inspector
