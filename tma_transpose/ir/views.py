"""The axes that several tensors have in common.

A walk lists the (size, stride) factors, outermost first, that visit a tensor's memory in the
row-major order of some value's elements. A reshape keeps that order, so it leaves the walk alone.
A cut is a count of elements after which one of its factors ends.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from math import prod
from operator import mul

from tma_transpose.errors import Unsupported
from tma_transpose.ir.stages import Digit, reading

Walk = tuple[tuple[int, int], ...]


def walk_of(sizes: Sequence[int], strides: Sequence[int]) -> Walk:
    return walk_along(reading(sizes, strides).digits)


def walk_along(digits: Iterable[Digit]) -> Walk:
    return tuple((digit.size, digit.stride) for digit in digits if digit.size > 1)


def cuts_of(sizes: Sequence[int]) -> list[int]:
    return _distinct([1, *accumulate(reversed(sizes), mul)])


def fits(walk: Walk, sizes: Sequence[int]) -> bool:
    """Whether it has one stride along each of these axes."""
    cuts = cuts_of(sizes)
    return all(cut in cuts for cut in _cuts(walk))


def common_sizes(needed: Iterable[Walk], wanted: Iterable[Walk]) -> tuple[int, ...]:
    """The fewest axes that fit these equally long walks: all that are needed, and then as many as can be."""
    cuts = _distinct([1, *(cut for walk in needed for cut in _cuts(walk))])
    if not _nest(cuts):
        raise Unsupported(
            "its outputs share no common axes: their shapes differ, or "
            "a reshape cuts across axes that are not contiguous, so it does more than relabel strides"
        )
    for cut in (cut for walk in wanted for cut in _cuts(walk)):
        if _nest(finer := _distinct([*cuts, cut])):
            cuts = finer
    return _between(cuts)


def matrix_sizes(needed: Sequence[Walk], wanted: Sequence[Walk], shape: Sequence[int]) -> tuple[int, ...]:
    """One or more batch axes, then the last two of `shape`."""
    rows, columns = shape[-2:]
    own = (((prod(shape[:-2]), 0), (rows, 0), (columns, 0)), *needed)
    cuts = [cut for cut in cuts_of(common_sizes(own, wanted)) if cut >= rows * columns]
    sizes = *(_between(cuts) or [1]), rows, columns
    if not all(fits(walk, sizes) for walk in needed):
        raise Unsupported("an output has no plain strides along the rows and the columns that it quantizes")
    return sizes


def strides_over(walk: Walk, sizes: Sequence[int]) -> tuple[int, ...]:
    """Of a walk that fits. 0 along an axis of size 1."""
    strides, remaining = [0] * len(sizes), list(walk)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            size, strides[axis] = remaining.pop()
            if size > sizes[axis]:
                remaining.append((size // sizes[axis], strides[axis] * sizes[axis]))
    return tuple(strides)


def _cuts(walk: Walk) -> list[int]:
    return cuts_of([size for size, _ in walk])


def _distinct(cuts: Iterable[int]) -> list[int]:
    """In order. A set would hash them, which fixes a symbol."""
    return [cut for cut, _ in groupby(sorted(cuts))]


def _nest(cuts: Sequence[int]) -> bool:
    return not any(outer % inner for inner, outer in pairwise(cuts))


def _between(cuts: Sequence[int]) -> tuple[int, ...]:
    return tuple(outer // inner for outer, inner in pairwise(reversed(cuts)))
