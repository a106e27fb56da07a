"""TMA's rules for addresses, pitches and boxes."""

from collections.abc import Sequence
from math import gcd
from typing import Protocol

from tma_transpose.errors import ValidationError
from tma_transpose.ir.integers import round_up
from tma_transpose.planning.gpu import H100, VECTOR_BYTES, Gpu
from tma_transpose.planning.run_kernel import Load
from tma_transpose.planning.tensor_map import TensorMap, violations


class Strided(Protocol):
    """A torch.Tensor, without the import."""

    @property
    def shape(self) -> Sequence[int]: ...

    def stride(self) -> Sequence[int]: ...

    def element_size(self) -> int: ...

    def data_ptr(self) -> int: ...


def tma_aligned_size(n: int, itemsize: int) -> int:
    """The least count of elements, n or more, that fills a multiple of 16 bytes.

    >>> tt.validators.tma_aligned_size(4097, itemsize=4)
    4100
    """
    if n < 0 or itemsize < 1:
        raise ValueError(f"tma_aligned_size needs n >= 0 and itemsize >= 1, and got n={n}, itemsize={itemsize}")
    return round_up(n, VECTOR_BYTES // gcd(itemsize, VECTOR_BYTES))


def check_tensor_map(tensor_map: TensorMap, gpu: Gpu = H100) -> None:
    """Raises unless the driver would encode it, and its copies would be right.

    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")]).plan
    >>> tt.validators.check_tensor_map(plan.tensor_maps[0])
    """
    if found := violations(tensor_map, gpu):
        raise ValidationError("; ".join(found))


def check_tma_alignment(tensor: Strided, *, store: bool = False, gpu: Gpu = H100) -> None:
    """Raises unless a tensor map can load the tensor, or with `store`, write it and nothing beside it.

    >>> tt.validators.check_tma_alignment(torch.empty(64, 32))
    >>> tt.validators.check_tma_alignment(torch.empty(64, 33))
    Traceback (most recent call last):
    tma_transpose.errors.ValidationError: the tensor: ...
    """
    axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)
    strides, sizes = zip(*axes or [(1, 1)], strict=True)
    itemsize = tensor.element_size()
    box = (max(VECTOR_BYTES // itemsize, 1), *[1] * (len(sizes) - 1))
    check_tensor_map(TensorMap("the tensor", itemsize, sizes, strides, box, 0, tensor.data_ptr(), store), gpu)


def check_runs(load: Load, input_strides: Sequence[int]) -> None:
    """A linear copy needs 16-byte alignment at both ends, so each run must land at its own offset modulo 16."""
    for axis, (shared, stride) in enumerate(zip(load.shared_strides, input_strides, strict=True)):
        if load.extents[axis] > 1 and (shared - stride * load.itemsize) % VECTOR_BYTES:
            raise ValidationError(
                f"{load.name}: axis {axis} has a pitch of {stride * load.itemsize} bytes and a shared pitch of "
                f"{shared}, and a linear copy needs them equal modulo {VECTOR_BYTES}"
            )
