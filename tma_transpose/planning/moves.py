"""How an operand travels between global memory and a thread's sub-tile, in any of the three kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two
from tma_transpose.ir.problem import Operand, Problem, Role
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import RAMP, Form, Window

Literals = tuple[int | None, ...]  # of a form's factors. None stands for a number that is an argument.


@dataclass(frozen=True)
class Pattern:
    """All that a kernel knows of a window, so that shapes share it. One with no `numbers` stands for plain strides."""

    address: Literals
    derived: tuple[tuple[Literals, bool], ...] = ()  # each with whether it is a ramp
    bounds: tuple[Literals, ...] = ()
    numbers: int = 0
    members: int = 0  # that its table has room for
    outer: Literals = ()
    is_searched: bool = False  # its members lie side by side
    lookup: tuple[str, bool] | None = None  # the dtype of its indices, and whether negative ones count from the end

    @classmethod
    def of(cls, operand: Operand) -> "Pattern":
        if (window := operand.window) is None:
            return cls(_literals(Form(operand.strides)))
        derived = tuple((_literals(form), divisor == RAMP) for form, divisor in window.derived)
        bounds = tuple(_literals(form) for form, _ in window.bounds)
        pattern = cls(_address_literals(window), derived, bounds, sum(1 for _ in numbers_of(window)))
        if (table := window.table) is None:
            return pattern
        members = ceil_power_of_two(len(table.members))
        lookup = (table.members[1].dtype, table.lookup.wraps) if table.lookup else None
        outer = _literals(table.outer)
        return replace(pattern, members=members, outer=outer, is_searched=bool(table.starts), lookup=lookup)


def _literals(form: Form) -> Literals:
    return tuple(int(factor) if -1 <= factor <= 1 else None for factor in form.factors)


def _address_literals(window: Window) -> Literals:
    """A part of length 1 has no stride along its join. As an argument, that 0 shares the kernel of longer parts."""
    literals = _literals(window.address)
    joined = {axis for form, _ in window.bounds for axis in range(window.rank) if form.factors[axis]}
    is_read = any(literal != 0 for literal in literals)
    return tuple(None if one == 0 and axis in joined and is_read else one for axis, one in enumerate(literals))


def numbers_of(window: Window) -> Iterator[int]:
    """The arguments that its Pattern leaves open. A product and a shift give quotients, exact below 2^31."""

    def of_form(form: Form, literals: Literals = ()) -> Iterator[int]:
        yield form.start
        yield from (n for n, literal in zip(form.factors, literals or _literals(form), strict=True) if literal is None)

    for form, divisor in window.derived:
        yield from of_form(form)
        if divisor != RAMP:
            bits = (divisor - 1).bit_length()
            yield from (divisor, ceil_div(2 ** (31 + bits), divisor), bits - 1)
    for form, size in window.bounds:
        yield from (*of_form(form), size)
    yield from of_form(window.address, _address_literals(window))
    if table := window.table:
        spare = ceil_power_of_two(len(table.members)) - len(table.members)
        yield from (*of_form(table.outer), *table.starts, *table.starts[-1:] * spare)
        if lookup := table.lookup:
            yield from (lookup.indices, lookup.index_stride, lookup.rows, lookup.row_stride)


@dataclass(frozen=True)
class Move:
    name: str
    dtype: str
    is_output: bool
    by_tma: bool
    is_crossing: bool  # its accesses run along the swizzled axis, not the free one
    vector: int  # elements in one access of a thread
    has_swizzled_axis: bool = True  # False where it is broadcast
    has_free_axis: bool = True
    role: Role = "values"
    window: Pattern | None = None
    is_backwards: bool = False  # an access has its elements in reverse
    uncut: tuple[int, int] = (1, 1)  # so many rows and columns of a sub-tile share the window's bounds and quotients
    spacing: int = 1  # a stepped slice's access spans so many elements for each of its own
    phase: int = 0  # and its first is this one of them
    is_enclosed: bool = False  # a bound of its own keeps its columns within the tensor

    @classmethod
    def of(
        cls,
        problem: Problem,
        operand: Operand,
        axes: tuple[int, int],
        neighbours: tuple[int, int],
        is_crossing: bool = False,
        by_tma: bool = False,
    ) -> "Move":
        """A sub-tile's rows and columns lie along those axes, in aligned groups of so many neighbours."""
        along = axes[not is_crossing]
        wanted = (
            gcd(neighbours[not is_crossing], problem.sizes[along])
            if operand.strides[along] and operand.role != "mask"
            else 1
        )
        vector = problem.vector_of(operand, along, wanted)
        has_rows, has_columns = (operand.strides[axis] != 0 for axis in axes)
        way = operand.is_output, by_tma, is_crossing, abs(vector), has_rows, has_columns, operand.role
        if (window := operand.window) is None:
            return cls(operand.name, operand.dtype, *way)
        # All or nothing, or lengths that change would each take a kernel. A bound along the rows costs little.
        rows, columns = (
            n if window.uncut_length(axis, n) == n else 1 for axis, n in zip(axes, neighbours, strict=True)
        )
        rows = rows if window.choices else 1
        return cls(operand.name, operand.dtype, *way, Pattern.of(operand), vector < 0, (rows, columns))

    @property
    def is_amax(self) -> bool:
        return self.role == "amax"

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def access_bytes(self) -> int:
        return self.vector * self.spacing * self.itemsize

    @property
    def tests(self) -> int:
        return len(self.window.bounds) + len(self.window.derived) + bool(self.window.members) if self.window else 0

    def describe_plainly(self) -> str:
        if self.is_amax:
            return "one atomic maximum for each block"
        counts = {"bounds": self.window.bounds, "derived indices": self.window.derived} if self.window else {}
        through = "".join(f", {name}: {len(found)}" for name, found in counts.items() if found)
        if self.window and self.window.members:
            through += ", from the rows that an index names" if self.window.lookup else ", from a table of tensors"
        if self.role == "mask":
            return f"no access{through}"
        return f"plain {self.access_bytes}-byte {'stores' if self.is_output else 'loads'}{through}"
