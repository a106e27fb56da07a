"""`compile_ahead`: pays for a range of shapes before the first request comes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.ir.problem import dense_strides, span
from tma_transpose.ir.windows import MAX_ALIGNMENT
from tma_transpose.pytorch.fusing.recording import trees
from tma_transpose.pytorch.portable import refuse_array
from tma_transpose.pytorch.trial_calls import check_inputs, keeping_statistics
from tma_transpose.runtime.shape_classes import replaying_new_classes


def compile_ahead(
    fn: Callable[..., Any], inputs: Sequence[Any], lengths: Iterable[int], dim: int | Sequence[int | None] = 0
) -> None:
    """Calls `fn` with each length in turn, so that later calls with these shapes compile nothing.

    `inputs` are its arguments at any length. `dim` is the axis that changes: one for every tensor, or one for each
    input, with None for those that stay as they are. The changing ones are replaced by zeros of the same
    dtype and layout. If one requires a gradient, the backward pass runs too, and leaves every `.grad` alone.

    >>> x = torch.randn(100, 64, device="cuda")
    >>> tt.compile_ahead(lambda x: tt.quantize(x, (1, 128)), [x], range(16, 129, 16))
    """
    check_inputs(inputs)
    axes = list(dim) if isinstance(dim, Sequence) else [dim if isinstance(x, Tensor) else None for x in inputs]
    sizes = [operator.index(length) for length in lengths]
    _check(inputs, axes, sizes)
    with replaying_new_classes(), keeping_statistics(fn):
        for length in sizes:
            given = [x if axis is None else _zeros_like(x, axis, length) for x, axis in zip(inputs, axes, strict=True)]
            results = [y for y in trees.leaves(Tensor, fn(*given)) if y.requires_grad]
            leaves = [x for x, axis in zip(given, axes, strict=True) if axis is not None and x.requires_grad]
            if results and leaves:
                torch.autograd.grad(results, leaves, list(map(torch.zeros_like, results)), allow_unused=True)


def _check(inputs: Sequence[Any], axes: Sequence[int | None], lengths: Sequence[int]) -> None:
    if len(axes) != len(inputs):
        raise ValueError(f"dim has {len(axes)} entries, and there are {len(inputs)} inputs")
    if all(axis is None for axis in axes):
        for place, x in enumerate(inputs):
            refuse_array(x, f"input {place}")
        raise ValueError("no input has an axis that changes. Name one in `dim`.")
    for place, (x, axis) in enumerate(zip(inputs, axes, strict=True)):
        if axis is not None and not (isinstance(x, Tensor) and -x.dim() <= axis < x.dim()):
            raise ValueError(f"input {place} has no axis {axis}. Give `dim` an entry for each input, and None for it.")
    if min(lengths, default=0) < 0:
        raise ValueError(f"lengths must be at least 0, and one is {min(lengths)}")


def _zeros_like(x: Tensor, axis: int, length: int) -> Tensor:
    """An axis that lies against the one inside it still does. Any other keeps its stride, where that has room."""
    sizes, strides = list(x.shape), list(dense_strides(x.shape) if x.is_contiguous() else x.stride())
    sizes[axis], inside, new_inside = length, 1, 1
    for stride, size, dim in sorted(zip(strides, x.shape, range(x.dim()), strict=True), key=lambda a: (*a[:2], -a[2])):
        if stride:
            strides[dim] = new_inside if stride == inside else max(stride, new_inside)
            inside, new_inside = stride * max(size, 1), strides[dim] * max(sizes[dim], 1)
    start = x.data_ptr() % MAX_ALIGNMENT // x.itemsize
    zeros = x.new_zeros(start + max(span(sizes, strides), 0))
    return zeros.as_strided(sizes, strides, start).detach().requires_grad_(x.requires_grad)
