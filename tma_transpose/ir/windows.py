"""Where an input's elements lie, when strides alone do not say: signed strides, a start, and bounds.

All are linear in the problem's indices, so a thread pays only for the axes along which its own elements differ. What is
not linear, such as a roll or a reflection, takes a derived index, in which it is linear again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tma_transpose.ir.integers import round_up
from tma_transpose.ir.symbols import gcd

RAMP = 0  # in place of a divisor
MAX_ALIGNMENT = 16  # bytes; no access asks for more, and so none has more elements


class Form(NamedTuple):
    """`start`, plus each index times its factor. The problem's axes come first, and then the derived indices."""

    factors: tuple[int, ...]
    start: int = 0


NO_FORM = Form(())


class Derived(NamedTuple):
    """The quotient of a form and the divisor; or for a RAMP, the form where that is positive, and else 0."""

    form: Form
    divisor: int


class Bound(NamedTuple):
    """It holds where 0 <= form < size."""

    form: Form
    size: int


class Member(NamedTuple):
    """One tensor of a table."""

    position: int  # among the call's inputs
    start: int  # in elements, within that input
    span: int
    dtype: str


class Lookup(NamedTuple):
    """Of a table whose rows are those of its first member that the second, a vector of indices, names."""

    indices: int
    index_stride: int
    rows: int
    row_stride: int
    row_span: int
    wraps: bool  # a negative index counts from the end


@dataclass(frozen=True)
class Table:
    """Many tensors that stand for one. With no `starts` they are stacked, and `outer` counts them, or the indices.

    Otherwise they lie side by side, and `outer` counts the rows. The address is then the place in a row, of which each
    member holds from its start to the next one's.
    """

    members: tuple[Member, ...]
    starts: tuple[int, ...] = ()  # and last, the end
    outer: Form = NO_FORM
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Window:
    derived: tuple[Derived, ...]
    bounds: tuple[Bound, ...]  # an element exists where all hold. Elsewhere it is zero, and nothing is read.
    address: Form  # in elements from the tensor's start
    span: int  # every address that exists is lower
    elements: int  # of the tensor, the most that it can read
    largest: int  # no form is larger in size
    table: Table | None = None

    @property
    def rank(self) -> int:
        return len(self.address.factors) - len(self.derived)

    @property
    def forms(self) -> Iterator[Form]:
        yield from (form for form, _ in (*self.derived, *self.bounds))
        yield from (self.address, *([self.table.outer] if self.table else ()))

    @property
    def choices(self) -> tuple[tuple[Form, int], ...]:
        """The derived indices, and then the form that picks a table's member, with what divides each one's start."""
        if (table := self.table) is None:
            return self.derived
        return *self.derived, ((self.address, gcd(*table.starts)) if table.starts else (table.outer, 1))

    def with_factors(self, changed: Callable[[tuple[int, ...]], tuple[int, ...]]) -> "Window":
        """Over other axes. `changed` gives a form's factors for those, from its factors for these."""
        rank = self.rank
        return self._with_forms(lambda form: Form((*changed(form.factors[:rank]), *form.factors[rank:]), form.start))

    def shifted(self, axis: int, by: int) -> "Window":
        """Its index 0 along the axis is this one's `by`."""
        return self._with_forms(lambda form: Form(form.factors, form.start + by * form.factors[axis]))

    def _with_forms(self, over: Callable[[Form], Form]) -> "Window":
        derived = tuple(Derived(over(form), divisor) for form, divisor in self.derived)
        bounds = tuple(Bound(over(form), size) for form, size in self.bounds)
        table = self.table and replace(self.table, outer=over(self.table.outer))
        return replace(self, derived=derived, bounds=bounds, address=over(self.address), table=table)

    def encloses(self, axis: int, size: int) -> bool:
        """Whether some bound fails for every index along the axis that is negative, or `size` or more."""
        alone = tuple(int(index == axis) for index in range(len(self.address.factors)))
        return any(factors == alone and limit - size <= start <= 0 for (factors, start), limit in self.bounds)

    def usual_steps(self) -> list[int]:
        """How far apart in memory most neighbours along each axis lie."""
        steps = [abs(factor) for factor in self.address.factors]
        if table := self.table:
            pitch = table.starts[-1] if table.starts else round_up(self.span, MAX_ALIGNMENT)
            steps = [own + abs(factor) * pitch for own, factor in zip(steps, table.outer.factors, strict=True)]
        for place, (form, divisor) in reversed(list(enumerate(self.derived, self.rank))):
            for index, factor in enumerate(form.factors):
                if factor and steps[place] and not steps[index]:
                    steps[index] = max(steps[place] * abs(factor) // (divisor or 1), 1)
        return steps[: self.rank]

    def tests_along(self, axis: int) -> int:
        """How many of its bounds and derived indices change along the axis, whether directly or not."""
        changing = [axis]
        for place, (form, _) in enumerate(self.choices, self.rank):
            changing += [place] * any(form.factors[index] for index in changing)
        indices = [index for index in changing if index < len(self.address.factors)]
        return len(changing) - 1 + sum(any(form.factors[index] for index in indices) for form, _ in self.bounds)

    def changes_along(self, axis: int, size: int) -> float:
        """About how often a bound or a derived index changes, in all the `size` steps along the axis."""
        wraps = sum(abs(form.factors[axis]) * size / divisor for form, divisor in self.derived if divisor)
        if table := self.table:
            key, length = (self.address, table.starts[-1]) if table.starts else (table.outer, len(table.members))
            wraps += abs(key.factors[axis]) * size * len(table.members) / length
        ends = sum(bool(form.factors[axis]) for form, _ in self.bounds)
        ramps = sum(bool(form.factors[axis]) for form, divisor in self.derived if not divisor)
        return wraps + ramps + ends * max(wraps, 1)

    def uncut_length(self, axis: int, wanted: int) -> int:
        """The largest divisor of `wanted` such that no bound or derived index changes within so many neighbours."""
        for form, limit in (*self.choices, *self.bounds):
            if form.factors[axis]:
                wanted = gcd(wanted, limit or 1, _unit(form, axis))
        return wanted

    def spaced_vector(self, axis: int, wanted: int) -> int:
        """As `vector`, of neighbours that lie a step apart, and share an aligned access with those between them."""
        (factors, start), step = self.address, self.address.factors[axis]
        others = (factor for index, factor in enumerate(factors) if index != axis)
        return self.uncut_length(axis, max(gcd(wanted * step, start - start % step, *others) // step, 1))

    def vector(self, axis: int, wanted: int) -> int:
        """As `uncut_length`, of neighbours that also lie side by side, and aligned. Negative if they lie backwards."""
        if self.table and self.table.outer.factors[axis]:
            return 1
        length = self.uncut_length(axis, gcd(wanted, _unit(self.address, axis)))
        return -length if length > 1 and self.address.factors[axis] < 0 else length


def _unit(form: Form, axis: int) -> int:
    """If the form counts by ones along the axis, what divides its lowest value in each aligned group of neighbours."""
    step = form.factors[axis]
    if abs(step) != 1:
        return 1
    return gcd(form.start + (step < 0), *(factor for index, factor in enumerate(form.factors) if index != axis))
