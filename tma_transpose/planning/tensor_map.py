"""A TMA descriptor as plain data, and every limit on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tma_transpose.ir.problem import Operand, dense_strides, overlaps_itself, span
from tma_transpose.planning.gpu import VECTOR_BYTES, Gpu

MAX_MAP_RANK = 5
MAX_BOX = 256
SWIZZLES = (32, 64, 128)
# Blackwell's driver can prefetch past the end of a smaller allocation when the tensor has gaps.
BLACKWELL_SAFE_BYTES = 128 * 1024


@dataclass(frozen=True)
class TensorMap:
    """Axes are listed innermost first, and strides count elements."""

    name: str
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0  # bytes
    address: int = 0  # only its alignment matters
    is_store: bool = False
    element_strides: tuple[int, ...] = ()  # all 1 unless given

    @property
    def extents(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its sizes, and its pitches in bytes, as the driver takes them."""
        return self.sizes, tuple(stride * self.itemsize for stride in self.strides[1:])


def map_of(
    operand: Operand, sizes: Sequence[int], axes: Sequence[int], box: Sequence[int], swizzle: int = 0
) -> TensorMap:
    """A map over `axes` of a problem. The box is 1 along those that `box` leaves out."""
    return TensorMap(
        operand.name,
        operand.itemsize,
        tuple(sizes[axis] for axis in axes),
        tuple(operand.strides[axis] for axis in axes),
        (*box, *[1] * (len(axes) - len(box))),
        swizzle,
        operand.alignment,
        operand.is_output,
    )


def violations(tensor_map: TensorMap, gpu: Gpu) -> list[str]:
    """Each names the operand, the value and the limit."""
    found = [*driver_violations(tensor_map)] or [*silent_violations(tensor_map, gpu)]
    return [f"{tensor_map.name}: {violation}" for violation in found]


def driver_violations(m: TensorMap) -> Iterator[str]:
    """What cuTensorMapEncodeTiled refuses."""
    if not 1 <= len(m.sizes) <= MAX_MAP_RANK:
        yield f"it has {len(m.sizes)} axes, and a tensor map takes 1 to {MAX_MAP_RANK}"
        return
    if m.itemsize not in (1, 2, 4, 8):
        yield f"its elements take {m.itemsize} bytes, and a tensor map takes 1, 2, 4 or 8"
    if offset := m.address % VECTOR_BYTES:
        yield f"its address is {offset} bytes past a multiple of {VECTOR_BYTES}"
    for size in m.sizes:
        if not 1 <= size <= 2**32:
            yield f"an axis has size {size}, outside 1 to 2^32"
    for pitch in (stride * m.itemsize for stride in m.strides[1:]):
        if pitch % VECTOR_BYTES:
            yield f"its pitch of {pitch} bytes is not a multiple of {VECTOR_BYTES}"
        if not 0 <= pitch < 2**40:
            yield f"its pitch of {pitch} bytes is not below 2^40"
    for extent in m.box:
        if not 1 <= extent <= MAX_BOX:
            yield f"its box spans {extent} elements of one axis, outside 1 to {MAX_BOX}"
    row = m.box[0] * m.itemsize
    if row % VECTOR_BYTES:
        yield f"its box is {row} bytes wide, not a multiple of {VECTOR_BYTES}"
    if m.swizzle not in (0, *SWIZZLES):
        yield f"its swizzle spans {m.swizzle} bytes, not one of {SWIZZLES}"
    elif 0 < m.swizzle < row:
        yield f"its box is {row} bytes wide, more than the swizzle's {m.swizzle}"
    for step in m.element_strides:
        if not 1 <= step <= 8:
            yield f"it has an element stride of {step}, outside 1 to 8"


def silent_violations(m: TensorMap, gpu: Gpu) -> Iterator[str]:
    """What the driver accepts, though the copy then faults or moves the wrong values."""
    if not gpu.has_tma:
        yield "the compute capability is {}.{}, and TMA needs 9.0".format(*gpu.capability)
    if m.strides[0] != 1:
        yield f"its innermost stride is {m.strides[0]} elements, not 1"
    if overlaps_itself(m.sizes, m.strides):
        yield f"its strides {m.strides} do not each span the axes inside them, of sizes {m.sizes}"
    if m.element_strides[:1] not in ((), (1,)):
        yield f"its innermost element stride is {m.element_strides[0]}, not 1"
    if any(size >= 2**31 for size in m.sizes):  # `max` would split a class by which axis is longest
        yield f"an axis has size {max(m.sizes)}, and coordinates must stay below 2^31"
    if m.box[0] * m.itemsize < m.swizzle:
        yield f"its box is {m.box[0] * m.itemsize} bytes wide, but its shared rows follow the swizzle's {m.swizzle}"
    row = m.sizes[0] * m.itemsize
    if m.is_store and row % VECTOR_BYTES:
        yield f"its rows end after {row} bytes, and a TMA store spills to the next multiple of {VECTOR_BYTES}"
    reach = span(m.sizes, m.strides) * m.itemsize
    if gpu.capability >= (10, 0) and reach < BLACKWELL_SAFE_BYTES and m.strides != dense_strides(m.sizes[::-1])[::-1]:
        yield (
            f"it is not dense and spans {reach} bytes; below {BLACKWELL_SAFE_BYTES}, "
            "such a map can fault on compute capability 10 and later"
        )
