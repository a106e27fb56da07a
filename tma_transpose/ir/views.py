"""Permutes, broadcasts, reshapes and slices as relabellings of strides.

A walk lists the (size, stride) factors, outermost first, that visit a tensor's memory in the
row-major order of some value's elements. A reshape keeps that order, so it leaves the walk alone.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from math import prod
from operator import mul

from tma_transpose.errors import Unsupported

Factor = tuple[int, int]
Walk = tuple[Factor, ...]

NOT_A_RELABELLING = "a reshape cuts across axes that are not contiguous, so it does more than relabel strides"


def walk_of(sizes: Sequence[int], strides: Sequence[int]) -> Walk:
    return _merged(zip(sizes, strides, strict=True))


def permuted(walk: Walk, shape: Sequence[int], dims: Sequence[int]) -> Walk:
    axes = _by_axis(walk, shape)
    return _merged(chain.from_iterable(axes[dim] for dim in dims))


def expanded(walk: Walk, shape: Sequence[int], wider: Sequence[int]) -> Walk:
    axes = zip(_by_axis(walk, shape), wider, strict=True)
    return _merged(chain.from_iterable(factors or [(size, 0)] for factors, size in axes))


def sliced(walk: Walk, shape: Sequence[int], axis: int, kept: range) -> tuple[Walk, int]:
    """The new walk, and how many elements further on it starts. Only an axis's outermost factor can be cut."""
    axes = _by_axis(walk, shape)
    (_, stride), *inner = axes[axis]
    unit = prod(size for size, _ in inner)
    if unit > 1 and (kept.start % unit or len(kept) % unit or kept.step > 1):
        raise Unsupported("a slice cuts across axes that a reshape has joined")
    axes[axis][0] = len(kept) // unit, stride * kept.step
    return _merged(chain.from_iterable(axes)), kept.start // unit * stride


def matrix_sizes(walks: Sequence[Walk], matrices: int, rows: int, columns: int) -> tuple[int, ...]:
    """One or more batch axes, then those two, along each of which every walk has a plain stride."""
    split = [_by_axis(walk, (matrices, rows, columns)) for walk in walks]
    if any(len(factors) > 1 for _, *matrix in split for factors in matrix):
        raise Unsupported("the rows or the columns that it quantizes are joined from axes that lie apart in memory")
    return *(common_sizes(tuple(batch) for batch, _, _ in split) or (1,)), rows, columns


def common_sizes(walks: Iterable[Walk]) -> tuple[int, ...]:
    """The fewest axes along which each of these equally long walks has plain strides."""
    cuts = {1}.union(*(accumulate((size for size, _ in reversed(walk)), mul) for walk in walks))
    steps = list(pairwise(sorted(cuts, reverse=True)))
    if any(outer % inner for outer, inner in steps):
        raise Unsupported(f"its tensors share no common axes: their shapes differ, or {NOT_A_RELABELLING}")
    return tuple(outer // inner for outer, inner in steps)


def strides_over(walk: Walk, sizes: Sequence[int]) -> tuple[int, ...]:
    """0 along an axis of size 1."""
    return tuple(stride for ((_, stride),) in (factors or [(1, 0)] for factors in _by_axis(walk, sizes)))


def _by_axis(walk: Walk, shape: Sequence[int]) -> list[list[Factor]]:
    remaining = list(walk)
    axes: list[list[Factor]] = []
    for wanted in reversed(shape):
        axes.insert(0, [])
        while wanted > 1:
            size, stride = remaining.pop()
            taken = min(size, wanted)
            if size % taken or wanted % taken:
                raise Unsupported(NOT_A_RELABELLING)
            if size > taken:
                remaining.append((size // taken, stride * taken))
            axes[0].insert(0, (taken, stride))
            wanted //= taken
    return axes


def _merged(factors: Iterable[Factor]) -> Walk:
    merged: list[Factor] = []
    for size, stride in factors:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)
