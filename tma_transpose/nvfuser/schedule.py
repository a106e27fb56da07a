"""Defines a tile kernel's fusion and schedules it, through nvFuser's Python frontend.

Analysis has folded every view into strides, so the fusion is rebuilt as pointwise arithmetic over the
kernel's own axes, [batch..., swizzled, free], and only its tensors' memory orders differ.
"""

from dataclasses import dataclass

from tma_transpose.ir.problem import Step
from tma_transpose.nvfuser.native import NVFUSER_DTYPES, Fusion, TensorView, Val, ir, nv, working_on
from tma_transpose.nvfuser.opcodes import CODES
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.tile_kernel import TileKernel

GRID = (nv.ParallelType.grid_x, nv.ParallelType.grid_y, nv.ParallelType.grid_z)


@dataclass(frozen=True)
class Scheduled:
    fusion: Fusion
    operands: list[TensorView]
    scalars: list[Val]
    buffers: dict[int, TensorView]  # in shared memory, by operand


def schedule_fusion(kernel: TileKernel) -> Scheduled:
    fusion = nv.Fusion()
    with working_on(fusion):
        scheduled = Scheduled(fusion, [], [], {})
        accessors = _define(kernel, scheduled)
        boxed = {ir.name(_schedule_box(kernel, scheduled, operand)) for operand in scheduled.buffers}
        results = (expression.output(0) for expression in ir.exprs(fusion))
        threaded = [tensor for tensor in results if tensor.is_tensor() and ir.name(tensor) not in boxed]
        outputs = set(map(ir.name, fusion.outputs()))
        for tensor in threaded:
            _spread_over_threads(kernel, tensor, accessors.get(ir.name(tensor)))
            if not ir.is_shared(tensor) and ir.name(tensor) not in outputs:
                tensor.set_allocation_domain(tensor.get_loop_domain(), True)
        nv.schedule.inline_most([tensor for tensor in threaded if not _is_loaded_ahead(kernel, tensor)])
        for tensor in threaded:
            # A broadcast tensor takes its threads from its readers' loops, so it has to share those.
            if _is_loaded_ahead(kernel, tensor) and any(map(ir.is_broadcast, tensor.get_logical_domain())):
                nv.schedule.inline_at(tensor, sum(map(bool, kernel.grid_axes)) + 2, True, [tensor])
    return scheduled


def _is_loaded_ahead(kernel: TileKernel, tensor: TensorView) -> bool:
    """Such a load keeps a loop of its own."""
    source = tensor.definition().input(0)
    is_load = source.is_tensor() and source.definition() is None and not ir.is_cpu_scalar(source)
    return is_load and kernel.loads_ahead


def _define(kernel: TileKernel, scheduled: Scheduled) -> dict[str, Move]:
    """Returns, by name, the tensors whose loops have to follow an operand's memory order."""
    accessors: dict[str, Move] = {}
    values: list[Val] = []
    for step in kernel.program.steps:
        if step.op == "load":
            values.append(_define_load(kernel, scheduled, kernel.moves[int(step.detail)]))
            accessors[ir.name(values[-1])] = kernel.moves[int(step.detail)]
        else:
            values.append(_define_step(kernel, scheduled, step, [values[source] for source in step.sources]))
    for result, move in zip(kernel.program.results, kernel.moves[len(scheduled.operands) :], strict=True):
        # The copy in registers gathers a vector in the output's order.
        step = kernel.program.steps[result]
        if _is_packed_cast(kernel, step):
            chain = [gathered := nv.ops.set(values[step.sources[0]]), _define_step(kernel, scheduled, step, [gathered])]
        else:
            chain = [nv.ops.set(values[result])]
        scheduled.operands.append(nv.ops.set(chain[-1]))
        scheduled.fusion.add_output(scheduled.operands[-1])
        accessors |= {ir.name(tensor): move for tensor in (*chain, scheduled.operands[-1])}
    for operand, (tensor, move) in enumerate(zip(scheduled.operands, kernel.moves, strict=True)):
        if move.by_tma:
            buffer = (tensor.cache_before if move.is_output else tensor.cache_after)(nv.LoadStoreOpType.tma)
            buffer.set_memory_type(nv.MemoryType.shared)
            scheduled.buffers[operand] = buffer
            accessors[ir.name(buffer)] = move
        elif not move.is_output:
            # By default a load is marked evict-first, which would drop a bias, or a line's other half, too early.
            accessors[ir.name(tensor.cache_after(nv.LoadStoreOpType.set, nv.CacheOp.all_levels))] = move
        _declare_layout(kernel, tensor, move)
    return accessors


def _is_packed_cast(kernel: TileKernel, step: Step) -> bool:
    """One instruction converts two floats to fp8. Done after the gather, it also spares shuffling single bytes."""
    is_fp8_cast = step.op == "cast" and step.dtype in ("float8_e4m3fn", "float8_e5m2")
    return is_fp8_cast and kernel.program.steps[step.sources[0]].dtype == "float32"


def _define_load(kernel: TileKernel, scheduled: Scheduled, move: Move) -> TensorView:
    shape = [*[-1] * kernel.batch_rank, -1 if move.has_swizzled_axis else 1, -1 if move.has_free_axis else 1]
    source = nv.define_tensor(shape, False, NVFUSER_DTYPES[move.dtype])
    scheduled.fusion.add_input(source)
    scheduled.operands.append(source)
    return nv.ops.set(source)


def _define_step(kernel: TileKernel, scheduled: Scheduled, step: Step, sources: list[Val]) -> Val:
    dtype = NVFUSER_DTYPES[step.dtype]
    if step.op == "constant":
        return nv.define_scalar(step.number, dtype)
    if step.op == "scalar":
        scheduled.scalars.append(nv.define_scalar(None, dtype))
        scheduled.fusion.add_input(scheduled.scalars[-1])
        return scheduled.scalars[-1]
    if step.op == "cpu_scalar":
        scheduled.scalars.append(nv.define_tensor([], [], dtype, is_cpu=True))
        scheduled.fusion.add_input(scheduled.scalars[-1])
        return nv.ops.broadcast(scheduled.scalars[-1], [True] * (kernel.batch_rank + 2))
    return ir.apply_op(CODES[step.op], sources, dtype)


def _declare_layout(kernel: TileKernel, tensor: TensorView, move: Move) -> None:
    """Only what vectors and TMA rely on is declared contiguous. The kernel reads every other stride as an argument."""
    *batch, swizzled, free = tensor.get_logical_domain()
    allocation = [*batch, free, swizzled] if move.is_crossing else [*batch, swizzled, free]
    tensor.set_allocation_domain(allocation, False)
    is_unit = move.by_tma or move.vector > 1
    flags = [None if ir.is_broadcast(axis) else is_unit and axis is allocation[-1] for axis in allocation]
    ir.set_contiguity(tensor, flags)


def _tile(kernel: TileKernel, tensor: TensorView) -> int:
    """-> [grid..., swizzled, free]. Returns the grid's rank."""
    swizzled = kernel.batch_rank
    tensor.split(swizzled + 1, kernel.tile_free)
    # Only tile counters are merged, and after the split, so that no box mixes a broadcast axis with a real one.
    tensor.split(swizzled, kernel.tile_swizzled).reorder({swizzled + 2: swizzled + 1})
    groups = [(axes, parallel) for axes, parallel in zip(kernel.grid_axes, GRID, strict=True) if axes][::-1]
    tensor.reorder({axis: place for place, axis in enumerate(axis for axes, _ in groups for axis in axes)})
    for place, (axes, parallel) in enumerate(groups):
        for _ in axes[1:]:
            tensor.merge(place, place + 1)
        tensor.axis(place).parallelize(parallel)
    return len(groups)


def _lay_out_box(kernel: TileKernel, tensor: TensorView, move: Move) -> int:
    """Arrange the tile as TMA lays it out in shared memory. Returns the grid's rank."""
    first = _tile(kernel, tensor)
    if not move.is_crossing:
        return first
    if kernel.interleaved:
        tensor.split(-1, kernel.chunk).reorder({-1: -2}).merge(-2, -1)
    row_bytes = kernel.row_bytes(move)
    tensor.split(first, row_bytes // move.itemsize).reorder({-1: -2})  # [boxes, rows, row]
    if kernel.swizzle(move):
        # The index of a 16-byte chunk is XORed with that of its 128-byte line.
        tensor.split(-1, VECTOR_BYTES // move.itemsize).split(-3, 8).split(-3, LINE_BYTES // row_bytes)
        tensor.swizzle(first + 2, first + 4)
    return first


def _schedule_box(kernel: TileKernel, scheduled: Scheduled, operand: int) -> TensorView:
    """Returns the tensor that TMA writes."""
    move, buffer = kernel.moves[operand], scheduled.buffers[operand]
    written = scheduled.operands[operand] if move.is_output else buffer
    first = _lay_out_box(kernel, written, move)
    for axis in written.get_loop_domain()[first:]:
        axis.parallelize(nv.ParallelType.tma)
    if move.is_output:
        _lay_out_box(kernel, buffer, move)
    buffer.set_allocation_domain(buffer.get_loop_domain(), True)
    if move.is_output:
        ir.reset_loops(buffer)  # it keeps that allocation, while its loops go to the threads that fill it
    return written


def _spread_over_threads(kernel: TileKernel, tensor: TensorView, move: Move | None) -> None:
    """-> [grid..., step, thread, sub-tile], the sub-tile in the memory order of the operand that it touches."""
    first = _tile(kernel, tensor)
    tensor.split(first + 1, kernel.chunk).split(first + 1, kernel.lanes_free)
    tensor.split(first, kernel.width).split(first, kernel.lanes_swizzled)
    # [warps down, lanes down, width, warps across, lanes across, chunk]
    tensor.reorder({first + 3: first + 1, first + 1: first + 2, first + 4: first + 3, first + 2: first + 4})
    tensor.merge(first + 2, first + 3).merge(first, first + 1).split(first, kernel.threads // WARP)
    tensor.merge(first + 1, first + 2).axis(first + 1).parallelize(nv.ParallelType.block_x)
    if move is None:
        return
    if move.is_crossing:
        tensor.reorder({-1: -2})
    if move.vector > 1:
        if move.vector < (kernel.width if move.is_crossing else kernel.chunk):
            tensor.split(-1, move.vector)
        source = tensor.definition().input(0)
        is_access = source.definition() is None or ir.is_shared(source) or ir.is_shared(tensor) or not tensor.uses()
        if is_access or ir.dtype(source) != ir.dtype(tensor):  # or a packed cast
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
