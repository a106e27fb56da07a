"""A chain of stages -> the window that it amounts to over a problem's axes.

A position is a start and a sum of terms. A stage deals those terms to its digits, and divides only where some term
wraps. A quotient is always exact, so the terms' ranges decide no more than how simple the window is.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from tma_transpose.ir.integers import round_up
from tma_transpose.ir.stages import Chain, Fold, Stage, row_major
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import MAX_ALIGNMENT, RAMP, Bound, Derived, Form, Table, Window


class Term(NamedTuple):
    """Wherever the bounds so far hold, its form lies from 0 to below `values`. Its weight is positive."""

    form: Form
    values: int
    weight: int


class Sum(NamedTuple):
    start: int
    terms: list[Term]

    @property
    def highest(self) -> int:
        return self.start + sum((count - 1) * weight for _, count, weight in self.terms)

    @property
    def form(self) -> Form:
        return _added(self.start, ((form, weight) for form, _, weight in self.terms))


class _Outside(Exception):
    """No position is inside."""


def window_of(chain: Chain, sizes: Sequence[int], is_mask: bool = False, table: Table | None = None) -> Window | None:
    """The chain starts from the row-major order of `sizes`. None where every element lies outside.

    A mask has only its last stage's bounds. Outside the earlier ones, nothing reads what it chooses.
    With a table it leads into the memory that `pitch_of` describes.
    """
    follower = _Follower(len(sizes))
    pairs = enumerate(zip(sizes, row_major(sizes), strict=True))
    position = Sum(0, [Term(_index(axis), size, weight) for axis, (size, weight) in pairs if size > 1])
    try:
        for stage in chain:
            if is_mask:
                follower.bounds.clear()
            position = follower.through(stage, position)
    except _Outside:
        return None
    outer = Sum(0, [])
    if table:
        outer, position = follower.divided(position, pitch_of(table), pitch_of(table))
    (derived, bounds, (address, outer_form)), last = follower.finished(position.form, outer.form), chain[-1]
    spans = [member.span for member in table.members] if table else [last.reach.stop]
    ends = [prod(sizes), *spans, *(max(stage.reach.stop, abs(stage.origin)) for stage in chain)]
    if not any(divisor for _, divisor in derived):  # a kernel may then step to an element from one that is outside
        ends.append(abs(address.start) + sum(abs(f) * (n - 1) for f, n in zip(address.factors, sizes, strict=False)))
    elements = prod(size for size, _, stride in last.digits if stride)
    return Window(derived, bounds, address, spans[0], elements, max(ends), table and replace(table, outer=outer_form))


def pitch_of(table: Table) -> int:
    """As one tensor, its members or its rows would lie so far apart. The gap keeps that axis from merging."""
    length = table.lookup.row_span if table.lookup else table.starts[-1] if table.starts else table.members[0].span
    return round_up(length, MAX_ALIGNMENT) + MAX_ALIGNMENT


class _Follower:
    def __init__(self, rank: int) -> None:
        self.rank, self.derived, self.bounds = rank, list[Derived](), list[Bound]()

    def through(self, stage: Stage, position: Sum) -> Sum:
        rest, start, terms = Sum(position.start - stage.origin, position.terms), stage.start, list[Term]()
        for place, (size, weight, stride) in enumerate(stage.digits):
            lower = stage.digits[place + 1 :]
            filled = 1 + sum((one.size - 1) * one.weight for one in lower) if stage.is_partial else weight
            digit, rest = self.divided(rest, weight, filled)
            if stage.is_partial:
                digit = self._bounded(digit, size)
            elif stage.fold and place == stage.fold.place:
                digit = self._folded(digit, stage.fold)
            if stride >= 0:
                start += digit.start * stride
                terms += (Term(form, count, own * stride) for form, count, own in digit.terms if stride)
            else:
                start += digit.highest * stride
                terms += (Term(_added(n - 1, [(form, -1)]), n, own * -stride) for form, n, own in digit.terms)
        return Sum(start, terms)

    def divided(self, total: Sum, weight: int, filled: int) -> tuple[Sum, Sum]:
        """The quotient and the remainder, wherever that is below `filled`.

        Elsewhere the remainder may be negative, as in the left border of a pad, which its own bound then excludes.
        """
        shares = [Term(form, count, own // weight) for form, count, own in total.terms if own >= weight]
        left = Sum(total.start, [Term(form, count, own % weight) for form, count, own in total.terms if own % weight])
        lead = left.highest // weight
        if left.start - lead * weight >= filled - weight:
            return Sum(lead, shares), Sum(left.start - lead * weight, left.terms)
        lead, start = divmod(left.start, weight)
        borrowed = 0
        if start >= filled:  # the quotient then steps where the terms wrap, as those of the other parts do
            lead, start, borrowed = lead + 1, 0, start - weight
        high, unit, low = _parted(Sum(start, left.terms), weight)
        quotient = self._derive(high.form, divisor := weight // unit)
        remainder = Term(_added(0, [(high.form, 1), (quotient, -divisor)]), divisor, unit)
        shares.append(Term(quotient, high.highest // divisor + 1, 1))
        return Sum(lead, shares), Sum(low.start + borrowed, [remainder, *low.terms])

    def _bounded(self, digit: Sum, size: int) -> Sum:
        if digit.start >= 0 and digit.highest < size:
            return digit
        high, unit, low = _parted(digit, size)
        first, last = max(high.start, 0), min(high.highest, size // unit - 1)
        if first > last:
            raise _Outside
        # An end that nothing reaches is rounded up, so that it seems to cut no vector.
        self.bounds.append(
            Bound(high.form, size // unit if last < high.highest else round_up(size // unit, MAX_ALIGNMENT))
        )
        inside = [Term(_added(-first, [(high.form, 1)]), last - first + 1, unit)] if last > first else []
        return Sum(first * unit + low.start, inside + low.terms)

    def _folded(self, digit: Sum, fold: Fold) -> Sum:
        index = Sum(digit.start - fold.before, digit.terms)
        under = self._ramp(_added(0, [(index.form, -1)]), -index.highest, -index.start)
        beyond = Sum(index.start + 1 - fold.size, index.terms)
        over = self._ramp(beyond.form, beyond.start, beyond.highest)
        return Sum(0, [Term(_added(0, [(index.form, 1), (under, fold.slope), (over, -fold.slope)]), fold.size, 1)])

    def _ramp(self, form: Form, lowest: int, highest: int) -> Form:
        return Form(()) if highest <= 0 else form if lowest >= 0 else self._derive(form, RAMP)

    def _derive(self, form: Form, divisor: int) -> Form:
        self.derived.append(Derived(form, divisor))
        return _index(self.rank + len(self.derived) - 1)

    def finished(self, *results: Form) -> tuple[tuple[Derived, ...], tuple[Bound, ...], list[Form]]:
        """Without the derived indices that nothing uses, and with as many factors in each form."""
        forms, kept = [*results, *(form for form, _ in self.bounds)], list[int]()
        for index, (form, _) in reversed(list(enumerate(self.derived, self.rank))):
            if any(_factor(user, index) for user in forms):
                kept.insert(0, index)
                forms.append(form)

        def whole(form: Form) -> Form:
            return Form(tuple(_factor(form, index) for index in (*range(self.rank), *kept)), form.start)

        derived = tuple(Derived(whole(form), divisor) for form, divisor in (self.derived[i - self.rank] for i in kept))
        return derived, tuple(Bound(whole(form), size) for form, size in self.bounds), list(map(whole, results))


def _parted(total: Sum, limit: int) -> tuple[Sum, int, Sum]:
    """As high * unit + low, where the unit divides `limit` and low stays below it. High has as few terms as can be."""
    terms = sorted(total.terms, key=lambda term: -term.weight)
    unit, taken = limit, 0
    while (low := Sum(total.start % unit, terms[taken:])).highest >= unit:
        unit, taken = gcd(unit, terms[taken].weight), taken + 1
    high = [Term(form, count, weight // unit) for form, count, weight in terms[:taken]]
    return Sum(total.start // unit, high), unit, low


def _index(place: int) -> Form:
    return Form((*[0] * place, 1))


def _factor(form: Form, index: int) -> int:
    return form.factors[index] if index < len(form.factors) else 0


def _added(start: int, multiples: Iterable[tuple[Form, int]]) -> Form:
    factors: list[int] = []
    for form, times in multiples:
        factors = [old + new * times for old, new in zip_longest(factors, form.factors, fillvalue=0)]
        start += form.start * times
    return Form(tuple(factors), start)
