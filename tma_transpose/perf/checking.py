"""Values and strides are checked before anything is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import Workload


class WrongResult(RuntimeError):
    """A candidate's output is not the workload's."""


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(-1).view(torch.uint8), b.contiguous().view(-1).view(torch.uint8))


def check_outputs(candidate: str, workload: Workload, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Copies are bit-exact. Arithmetic may differ from eager's, which rounds after every op, in the last bits."""
    expected = OPERATIONS[workload.op].function(workload.dims)(*inputs)
    for found, wanted in zip(outputs, expected, strict=True):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype) or not found.is_contiguous():
            raise WrongResult(f"{candidate} on {workload.name}: {found.dtype} {found.shape}, strides {found.stride()}")
        if not same_bits(found, wanted):
            epsilon = torch.finfo(found.dtype).eps * (4 if found.itemsize > 1 else 1) if workload.op != "copy" else 0
            if not epsilon or not torch.allclose(found.double(), wanted.double(), rtol=epsilon, atol=epsilon):
                raise WrongResult(f"{candidate} on {workload.name}: its values differ from eager PyTorch's")
