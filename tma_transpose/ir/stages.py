"""Every move of elements, as a chain of one kind of step.

A stage takes a position in one strided layout to the same element's position in another. Reading a view is a stage
from a dense layout, and writing through a view is a stage to one. So a slice, a flip, a repeat, a pad and each part of
a concatenation are stages. Neighbouring stages join wherever the result is still a stage, and most chains end as one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from tma_transpose.ir.symbols import gcd


class Digit(NamedTuple):
    """One axis of both layouts."""

    size: int
    weight: int  # its stride in the first
    stride: int  # in the second; it may be negative


class Reach(NamedTuple):
    """A `range` would take no symbols."""

    start: int
    stop: int


class Fold(NamedTuple):
    """Turns one digit back at both ends of a shorter axis, as a pad does that takes its values from the tensor."""

    place: int
    before: int
    size: int
    slope: int  # by how much its steps change there: 1 repeats the edge, and 2 reflects


@dataclass(frozen=True)
class Stage:
    """A position less `origin` is divided by each weight in turn, the largest first. The last weight is 1."""

    digits: tuple[Digit, ...]
    start: int = 0
    origin: int = 0
    is_partial: bool = False  # some positions have a digit past its size. They lie outside, and lead nowhere.
    fold: Fold | None = None

    @property
    def reach(self) -> Reach:
        """The positions that it leads to."""
        return _reach(self.start, ((digit.size, digit.stride) for digit in self.digits))


Chain = tuple[Stage, ...]


def reading(sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> Stage:
    """From the row-major order of a view's elements to their places in its memory."""
    return Stage(_merged(map(Digit, sizes, row_major(sizes), strides)), start)


def writing(sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> Stage:
    """The inverse, of a view whose elements do not overlap."""
    digits = sorted(map(Digit, sizes, strides, row_major(sizes)), key=lambda digit: -digit.weight)
    return Stage(_merged(digits), origin=start, is_partial=True)


def folding(sizes: Sequence[int], axis: int, before: int, after: int, slope: int) -> Stage:
    """From the row-major order of a value that is padded along one axis, to that of the value itself."""
    outer, size, inner = prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1 :])
    length = before + size + after
    digits = Digit(outer, length * inner, size * inner), Digit(length, inner, inner), Digit(inner, 1, 1)
    return Stage(digits, fold=Fold(1, before, size, slope))


def only_testing(stage: Stage) -> Stage:
    """The same positions lie inside, and all lead to 0."""
    return replace(stage, digits=_merged(Digit(size, weight, 0) for size, weight, _ in stage.digits), start=0)


def joined(stages: Sequence[Stage]) -> Chain | None:
    """The same chain in fewer stages, or None where every position lies outside."""
    chain: Chain = ()
    for stage in reversed(stages):
        while chain and not (stage.fold or chain[0].fold):
            both, is_exact = _through(stage, chain[0])
            if both is None:
                return None
            if not is_exact:
                break
            stage, chain = replace(both, digits=_merged(both.digits)), chain[1:]
        chain = (stage, *chain)
    return chain


def steps_of(chain: Chain) -> tuple[Digit, ...]:
    """The first stage's digits, cut where later ones wrap, each with its usual stride in memory."""
    first = chain[0]
    for stage in chain[1:]:
        first = _through(first, replace(stage, is_partial=False))[0] or first
    return first.digits


def _through(first: Stage, second: Stage) -> tuple[Stage | None, bool]:
    """Both as one, and whether that is exact: no digit of `second` wraps, or passes its size, along one of `first`."""
    rest, start, never_wraps, is_inside = first.start - second.origin, second.start, True, True
    parts = [(digit, 0) for digit in first.digits]  # what is left of each, and its stride so far
    for size, weight, stride in second.digits:
        parts = [piece for part in parts for piece in _cut(*part, weight)]
        shares = [abs(digit.stride) // weight * (1 if digit.stride > 0 else -1) for digit, _ in parts]
        parts = [
            (Digit(digit.size, digit.weight, digit.stride - share * weight), found + share * stride)
            for (digit, found), share in zip(parts, shares, strict=True)
        ]
        lead, rest = divmod(rest, weight)
        start += lead * stride
        left = _reach(rest, ((digit.size, digit.stride) for digit, _ in parts))
        taken = _reach(lead, zip((digit.size for digit, _ in parts), shares, strict=True))
        never_wraps &= left.start >= 0 and left.stop <= weight
        if never_wraps and second.is_partial and (taken.stop <= 0 or taken.start >= size):
            return None, True
        is_inside &= taken.start >= 0 and taken.stop <= size
    digits = tuple(Digit(digit.size, digit.weight, found) for digit, found in parts)
    return replace(first, digits=digits, start=start), never_wraps and is_inside


def _cut(digit: Digit, found: int, weight: int) -> Iterator[tuple[Digit, int]]:
    """In two, where whole periods of it step over a multiple of `weight`."""
    period = weight // gcd(weight, digit.stride)
    if 1 < period < digit.size and digit.size % period == 0:
        yield Digit(digit.size // period, digit.weight * period, digit.stride * period), found * period
        digit = Digit(period, digit.weight, digit.stride)
    yield digit, found


def _reach(start: int, factors: Iterable[tuple[int, int]]) -> Reach:
    ends = [(size - 1) * stride for size, stride in factors]
    return Reach(start + sum(min(end, 0) for end in ends), start + sum(max(end, 0) for end in ends) + 1)


def row_major(sizes: Sequence[int]) -> list[int]:
    weights = [1]
    for size in reversed(sizes):
        weights.insert(0, weights[0] * size)
    return weights[1:]


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for size, weight, stride in (digit for digit in digits if digit.size > 1):
        is_adjacent = merged and merged[-1][1:] == (weight * size, stride * size)
        merged.append(Digit(size * merged.pop().size if is_adjacent else size, weight, stride))
    return tuple(merged if merged and merged[-1].weight == 1 else (*merged, Digit(1, 1, 0)))
