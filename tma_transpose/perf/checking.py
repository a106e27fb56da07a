"""Values and strides are checked before anything is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tma_transpose.perf.candidates import OURS
from tma_transpose.perf.cast_jobs import CAST_JOBS
from tma_transpose.perf.workloads import Workload


class WrongResult(RuntimeError):
    """A candidate's output is not the workload's."""


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(-1).view(torch.uint8), b.contiguous().view(-1).view(torch.uint8))


def check_outputs(candidate: str, workload: Workload, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Copies are bit-exact. Arithmetic may differ from eager's, which rounds after every op, in the last bits."""
    operation = workload.operation
    expected = operation.function(workload.dims)(*inputs)
    for place, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        is_scale = operation.block is not None and place % 2 == 1  # whose padding differs among the candidates
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype) or not (found.is_contiguous() or is_scale):
            raise WrongResult(f"{candidate} on {workload.name}: {found.dtype} {found.shape}, strides {found.stride()}")
        if not same_bits(found, wanted):
            relative, absolute = _tolerances(workload, found.dtype, is_scale)
            job = CAST_JOBS.get(workload.op)
            if job and job.has_roundings and candidate != OURS and found.itemsize == 1:
                absolute = 2 * torch.finfo(found.dtype).max * torch.finfo(torch.bfloat16).eps
            if not relative or not torch.allclose(found.double(), wanted.double(), relative, absolute):
                raise WrongResult(f"{candidate} on {workload.name}: its values differ from eager PyTorch's")


def _tolerances(workload: Workload, dtype: torch.dtype, is_scale: bool) -> tuple[float, float]:
    """A scale follows one element of x, and so has the precision of x's dtype."""
    if workload.op == "copy" or not dtype.is_floating_point:
        return 0, 0
    epsilon = torch.finfo(workload.dtype if is_scale else dtype).eps * (4 if is_scale or dtype.itemsize > 1 else 1)
    return epsilon, 0 if is_scale else epsilon
