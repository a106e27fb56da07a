"""What a kernel has to do: operands over common axes, and the arithmetic between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

from tma_transpose.ir.dtypes import CARRIERS, ITEMSIZES
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.operations import OPERATIONS
from tma_transpose.ir.recipes import Recipe
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import MAX_ALIGNMENT, Member, Window

MAX_OPERANDS = 128  # with a tensor map each, their parameters stay inside the 32,764 bytes that a kernel may take
MAX_OPERATIONS = 4096
MAX_STEPS = 16 * MAX_OPERATIONS  # an operation is a few steps, and each different move of its result repeats them
NO_TENSOR = -1  # the position of a mask
# The program loads and stores "values". An "amax" is one float32, raised to the largest of a result that is not stored.
# A "mask" has no memory: it loads whether its window's bounds hold. A run kernel's threads compute what is "filled"
# into shared memory. The rest belong to a Recipe.
Role = Literal["values", "mask", "amax", "filled", "data", "scales", "maxima", "offsets"]


@dataclass(frozen=True)
class Operand:
    """One way in which a tensor is read or written. `x + x.T` reads one tensor as two operands."""

    is_output: bool
    position: int  # among the call's inputs, or among its outputs
    dtype: str
    strides: tuple[int, ...]  # in elements, for each axis of the problem; 0 where it is broadcast
    alignment: int = MAX_ALIGNMENT  # the largest power of two, up to 16, that divides its address
    offset: int = 0  # bytes from the start of its tensor, for a slice
    role: Role = "values"
    sizes: tuple[int, ...] | None = None  # where it lies over axes of its own, as many as the problem's
    window: Window | None = None  # finds an input's elements. Its strides then only say how far apart most of them lie.

    @property
    def name(self) -> str:
        if self.role in ("mask", "filled"):
            return "a mask" if self.role == "mask" else f"computed tile {self.position}"
        return f"{'output' if self.is_output else 'input'} {self.position}"

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def is_tiled(self) -> bool:
        """A bias or a scale is not."""
        return all(self.strides) and self.role != "mask"

    @property
    def is_bounded(self) -> bool:
        """As the operands of a pad or a join are."""
        return bool(self.window and self.window.bounds)

    @property
    def axes_inside_out(self) -> list[int]:
        return sorted((axis for axis, stride in enumerate(self.strides) if stride), key=self.strides.__getitem__)

    @property
    def inner_axis(self) -> int | None:
        return next(iter(self.axes_inside_out), None)

    def continues(self, axis: int, inner: int, length: int) -> bool:
        """Whether `axis` may merge with the `length` elements along `inner`."""
        if self.window:
            return all(factors[axis] == factors[inner] * length for factors, _ in self.window.forms)
        return self.strides[axis] == self.strides[inner] * length

    def with_axes(self, axes: Sequence[tuple[int, int, int]]) -> "Operand":
        def over(factors: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(factors[old] * step for old, _, step in axes)

        window = self.window and self.window.with_factors(over)
        return self if self.sizes else replace(self, strides=over(self.strides), window=window)

    def widest_vector(self, axis: int) -> int:
        """The most elements along `axis` that one access can take, as far as alignment goes."""
        if self.strides[axis] != 1:
            return 1
        pitches = (stride * self.itemsize for other, stride in enumerate(self.strides) if other != axis)
        return max(gcd(self.alignment, *pitches) // self.itemsize, 1)


@dataclass(frozen=True)
class Step:
    """One value of the arithmetic."""

    op: str  # "load", "scalar", "cpu_scalar", "constant", "cast", or a name in the table of operations
    dtype: str
    sources: tuple[int, ...] = ()  # earlier steps
    # The operand of a load; the place of a scalar; or a constant's repr,
    # which unlike the number tells 0.0 from -0.0 and equals itself for NaN.
    detail: int | str = 0

    @property
    def number(self) -> complex:
        """A constant's value."""
        text = str(self.detail)
        if text in ("True", "False"):
            return text == "True"
        return int(text) if text.lstrip("-").isdigit() else complex(text) if "j" in text else float(text)


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the step that each output stores

    @property
    def is_copy(self) -> bool:
        return len(self.steps) == len(self.results) == 1

    @property
    def loads_of_results(self) -> list[set[int]]:
        """The operands that each result depends on."""
        loads: list[set[int]] = []
        for step in self.steps:
            loads.append({int(step.detail)} if step.op == "load" else set().union(*(loads[s] for s in step.sources)))
        return [loads[result] for result in self.results]

    @property
    def loads(self) -> list[int]:
        return [int(step.detail) for step in self.steps if step.op == "load"]

    @property
    def costs(self) -> list[int]:
        return [OPERATIONS[step.op].cost for step in self.steps if step.op in OPERATIONS]


@dataclass(frozen=True)
class Scalar:
    """A number passed to the kernel: one of the call's inputs, or else a fixed value such as a size."""

    dtype: str
    position: int | None
    value: int = field(default=0, hash=False)  # a hash would fix a symbol


@dataclass(frozen=True)
class Problem:
    sizes: tuple[int, ...]
    operands: tuple[Operand, ...]  # the inputs, then the outputs
    program: Program
    scalars: tuple[Scalar, ...] = ()
    recipe: Recipe | None = None  # for the program's last result. The last scalar is then the floor of an amax.
    changing_axis: int | None = None  # its size differs from call to call, so one kernel should serve many
    is_always_cut: bool = False  # a run kernel's tile keeps its length along that axis, even if the axis is shorter

    def is_cut(self, axis: int, extent: int) -> bool:
        """Whether tiles of that extent are laid out as pieces of the axis, which suit any length, and not as all."""
        return (self.is_always_cut and axis == self.changing_axis) or extent < self.sizes[axis]

    def sizes_of(self, operand: Operand) -> tuple[int, ...]:
        return operand.sizes or self.sizes

    def span_of(self, operand: Operand) -> int:
        return operand.window.span if operand.window else span(self.sizes_of(operand), operand.strides)

    def bytes_of(self, operand: Operand) -> int:
        pairs = zip(self.sizes_of(operand), operand.strides, strict=True)
        elements = prod(size for size, stride in pairs if stride)
        return (min(elements, operand.window.elements) if operand.window else elements) * operand.itemsize

    def vector_of(self, operand: Operand, axis: int, wanted: int) -> int:
        """How many of `wanted` elements along `axis` one access can take. Negative if they lie backwards."""
        if not operand.window:
            return gcd(wanted, operand.widest_vector(axis))
        wanted = gcd(wanted, self.sizes[axis], MAX_ALIGNMENT)
        return operand.window.vector(axis, gcd(wanted, max(operand.alignment // operand.itemsize, 1)))

    @property
    def inputs(self) -> list[Operand]:
        return [operand for operand in self.operands if not operand.is_output]

    @property
    def members(self) -> list[Member]:
        """Of all its tables."""
        return [member for o in self.operands if o.window and o.window.table for member in o.window.table.members]

    @property
    def sources(self) -> list[int]:
        """The position of the input behind each address that a launch takes for its loads."""
        return [*(member.position for member in self.members), *(operand.position for operand in self.inputs)]

    @property
    def outputs(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.is_output]

    @property
    def moved_bytes(self) -> int:
        reads = 2 if self.recipe and self.recipe.measures_first and self.recipe.phase == "all" else 1
        return sum(self.bytes_of(o) * (1 if o.is_output else reads) for o in self.operands if o.role != "mask")

    @property
    def needs_wide_indices(self) -> bool:
        """The threshold leaves a bit for the offsets of a partial tile, which pass the end."""
        return max(o.window.largest if o.window else self.span_of(o) for o in self.operands) >= 2**30

    def count_tiles(self, tile: Sequence[int]) -> int:
        """`tile` spans the last axes, and is 1 along those before."""
        batch = len(self.sizes) - len(tile)
        return prod(self.sizes[:batch]) * prod(map(ceil_div, self.sizes[batch:], tile))

    def with_axes(self, axes: Sequence[tuple[int, int, int]]) -> "Problem":
        """The same problem over new axes, each given as (old axis, size, steps along the old axis)."""
        operands = (operand.with_axes(axes) for operand in self.operands)
        changing = next((new for new, (old, _, _) in enumerate(axes) if old == self.changing_axis), None)
        return replace(self, sizes=tuple(size for _, size, _ in axes), operands=tuple(operands), changing_axis=changing)

    def reordered(self, order: Sequence[int]) -> "Problem":
        return self.with_axes([(axis, self.sizes[axis], 1) for axis in order])

    def simplified(self) -> "Problem":
        """Axes in the first output's order, with none of size 1, merged wherever every operand allows it."""
        axes: list[tuple[int, int, int]] = []
        for axis in self.outputs[0].axes_inside_out:
            size = self.sizes[axis]
            if size == 1:
                continue
            if axes and all(operand.continues(axis, *axes[0][:2]) for operand in self.operands):
                axes[0] = (axes[0][0], axes[0][1] * size, 1)
            else:
                axes.insert(0, (axis, size, 1))
        if not axes:  # a single element still needs an axis to lie along
            windows = (o.window and o.window.with_factors(lambda _: (0,)) for o in self.operands)
            operands = (replace(o, strides=(1,), window=w) for o, w in zip(self.operands, windows, strict=True))
            return replace(self, sizes=(1,), operands=tuple(operands))
        return self.with_axes(axes)


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether, in order of stride, some axis fails to step over all that lies inside it."""
    inside = 1
    for stride, size in sorted((stride, size) for size, stride in zip(sizes, strides, strict=True) if size > 1):
        if stride < inside:
            return True
        inside += (size - 1) * stride
    return False


def dense_strides(sizes: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps whose axes lie in `order`, outermost first. Row-major by default."""
    strides, stride = [0] * len(sizes), 1
    for axis in reversed(order or range(len(sizes))):
        strides[axis] = stride
        stride *= max(sizes[axis], 1)
    return tuple(strides)


def alignment_of(address: int) -> int:
    return gcd(address, MAX_ALIGNMENT)


def copy_problem(sizes: Sequence[int], itemsize: int, source: Operand, target: Operand) -> Problem:
    """A bit-exact copy. An innermost axis that both sides share is folded into wider elements."""
    problem = _carried(tuple(sizes), (source, target), itemsize).simplified()
    inner = len(problem.sizes) - 1
    fold = gcd(problem.sizes[inner], *(operand.widest_vector(inner) for operand in problem.operands))
    if fold == 1:
        return problem
    operands = tuple(replace(o, strides=(*(s // fold for s in o.strides[:inner]), 1)) for o in problem.operands)
    return _carried((*problem.sizes[:inner], problem.sizes[inner] // fold), operands, itemsize * fold).simplified()


def _carried(sizes: tuple[int, ...], operands: tuple[Operand, ...], itemsize: int) -> Problem:
    dtype = CARRIERS[itemsize]
    return Problem(sizes, tuple(replace(o, dtype=dtype) for o in operands), Program((Step("load", dtype),), (0,)))
