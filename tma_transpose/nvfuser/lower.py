"""TileKernel -> CUDA source: nvFuser lowers the schedule, and its account of the kernel is held against the Plan's."""

from math import prod
from typing import Any

from tma_transpose.errors import Unsupported, ValidationError
from tma_transpose.ir.integers import ceil_div
from tma_transpose.kernels.source import Parameter, Source
from tma_transpose.nvfuser import edits
from tma_transpose.nvfuser.axis_graph import axis_graph
from tma_transpose.nvfuser.formulas import evaluate
from tma_transpose.nvfuser.native import ir, working_on
from tma_transpose.nvfuser.schedule import Scheduled, schedule_fusion
from tma_transpose.planning.tile_kernel import TileKernel
from tma_transpose.validators import check_broadcast_interference

Lowered = dict[str, Any]  # see csrc_patches/lowering.h


class NotLowered(Unsupported):
    """As with some results that meet only in a broadcast input, whose threads it cannot map to each other."""


def tile_source(kernel: TileKernel) -> Source:
    scheduled = schedule_fusion(kernel)
    check_broadcast_interference(axis_graph(scheduled.fusion))
    lowered = lower(scheduled, kernel.wide_indices)
    operands = {ir.name(tensor): operand for operand, tensor in enumerate(scheduled.operands)}
    buffers = {ir.name(tensor): operand for operand, tensor in scheduled.buffers.items()}
    check_agreement(kernel, lowered, operands, buffers)

    prelude, code, epilogue = lowered["source"].partition(lowered["kernel"])
    code = edits.separate_registers(edits.entry_point(code, kernel.threads))
    prelude, code = edits.packed_conversion(edits.float_abs(edits.float_clamp(prelude)), code)
    if buffers:
        prelude = edits.cache_policy(edits.barrier_runtime(prelude), kernel.cache_policy, kernel.store_cache_policy)
        code = edits.shared_barrier(edits.planned_arena(code, kernel, buffers), kernel, buffers)
        prelude, code = edits.memory_clobbers(prelude, code)
    if edits.reads_before_wait(code):
        raise ValidationError("the kernel reads a tile before it waits for the load")

    places = operands | {ir.name(scalar): place for place, scalar in enumerate(scheduled.scalars)}
    parameters = (Parameter(p["kind"], places[p["name"]], tuple(p.get("order", ()))) for p in lowered["parameters"])
    return Source(edits.KERNEL_NAME, prelude, code, epilogue, tuple(parameters), _padding(lowered))


def lower(scheduled: Scheduled, wide_indices: bool) -> Lowered:
    with working_on(scheduled.fusion):
        try:
            return dict(ir.lower(scheduled.fusion, edits.KERNEL_NAME, wide_indices))
        except RuntimeError as error:
            raise NotLowered(f"nvFuser cannot lower it: {' '.join(str(error).splitlines()[:2])}") from error


def check_agreement(kernel: TileKernel, lowered: Lowered, operands: dict[str, int], buffers: dict[str, int]) -> None:
    """Evaluates nvFuser's formulas on a shape with partial tiles, whose sizes and strides all differ."""
    rank, tile = kernel.batch_rank + 2, kernel.tile
    sub_tile = (*[1] * kernel.batch_rank, kernel.width, kernel.chunk)
    sizes = [(7 + 4 * axis) * tile[axis] + sub_tile[axis] for axis in range(rank)]
    strides = [16 * prod(sizes) * place + 1 for place in reversed(range(rank))]
    values = {name: {"logical_size": sizes, "alloc_stride": strides} for name in operands}

    def expect(what: str, formula: Any, planned: Any) -> None:
        if (found := evaluate(formula, values)) != planned:
            raise ValidationError(f"nvFuser and the plan disagree on {what}: {found} against {planned}")

    expect("the block", lowered["extents"].get("threadIdx.x"), kernel.threads)
    for name, axes in zip("xyz", kernel.grid_axes, strict=True):
        tiles = prod(ceil_div(sizes[axis], tile[axis]) for axis in axes)
        expect(f"the grid's {name}", lowered["extents"].get(f"blockIdx.{name}", 1), tiles)
    for condition, message in lowered["conditions"]:
        expect(message, condition, True)
    for buffer in lowered["buffers"]:
        if buffer["name"] in buffers:
            expect("a buffer's size", buffer["elements"], prod(tile))
    orders = {p["name"]: p["order"][::-1] for p in lowered["parameters"] if p["kind"] == "tensor"}
    for found in (p for p in lowered["parameters"] if p["kind"] == "tensor_map"):
        move, axes = kernel.moves[operands[found["name"]]], orders[found["name"]]
        expect(f"the sizes of {move.name}", found["sizes"], tuple(sizes[axis] for axis in axes))
        expect(f"the pitches of {move.name}", found["strides"], tuple(s * move.itemsize for s in strides[-2::-1]))
        expect(f"the tile of {move.name}", found["box"], tuple(tile[axis] for axis in axes))
        expect(f"the swizzle of {move.name}", found["swizzle"], kernel.swizzle(move))


def _padding(lowered: Lowered) -> int:
    spans = {evaluate(b["offset"], {}): evaluate(b["elements"], {}) * b["itemsize"] for b in lowered["buffers"]}
    return max(int(max((offset + size for offset, size in spans.items()), default=0) - sum(spans.values())), 0)
