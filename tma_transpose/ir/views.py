"""Permutes, broadcasts and reshapes as relabellings of strides.

A walk lists the (size, stride) factors, outermost first, that visit a tensor's memory in the
row-major order of some value's elements. A reshape keeps that order, so it leaves the walk alone.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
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


def common_sizes(walks: Iterable[Walk]) -> tuple[int, ...]:
    """The fewest axes along which each of these equally long walks has plain strides."""
    cuts = {1}.union(*(accumulate((size for size, _ in reversed(walk)), mul) for walk in walks))
    steps = list(pairwise(sorted(cuts, reverse=True)))
    if any(outer % inner for outer, inner in steps):
        raise Unsupported(f"its tensors share no common axes: their shapes differ, or {NOT_A_RELABELLING}")
    return tuple(outer // inner for outer, inner in steps)


def strides_over(walk: Walk, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(stride for ((_, stride),) in _by_axis(walk, sizes))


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
