"""Defines a tile kernel's fusion and schedules it, through nvFuser's Python frontend.

Analysis has folded every view into strides, so the fusion is rebuilt as pointwise arithmetic over the
kernel's own axes, [batch..., swizzled, free], and only its tensors' memory orders differ.
"""

from dataclasses import dataclass

from tma_transpose.codegen.native import NVFUSER_DTYPES, Fusion, TensorView, Val, ir, nv, working_on
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP
from tma_transpose.planning.problem import Step
from tma_transpose.planning.tile_kernel import Move, TileKernel

GRID = (nv.ParallelType.grid_x, nv.ParallelType.grid_y, nv.ParallelType.grid_z)


@dataclass(frozen=True)
class Scheduled:
    fusion: Fusion
    operands: list[TensorView]
    scalars: list[Val]
    buffers: dict[int, TensorView]  # in shared memory, by operand


def schedule_fusion(kernel: TileKernel, batch_loads: bool = True) -> Scheduled:
    """With `batch_loads`, nvFuser issues every TMA load before the first wait."""
    fusion = nv.Fusion()
    with working_on(fusion):
        scheduled = Scheduled(fusion, [], [], {})
        accessors = _define(kernel, scheduled)
        boxed = _schedule_boxes(kernel, scheduled, batch_loads)
        threaded = [
            tensor
            for expression in ir.exprs(fusion)
            if (tensor := expression.output(0)).is_tensor() and not any(tensor is other for other in boxed)
        ]
        for tensor in threaded:
            move = accessors.get(ir.name(tensor))
            _spread_over_threads(kernel, tensor, move)
        for tensor in threaded:
            if _is_in_registers(tensor, scheduled):
                tensor.set_allocation_domain(tensor.get_loop_domain(), True)
        nv.schedule.inline_most(threaded)
    return scheduled


def _is_in_registers(tensor: TensorView, scheduled: Scheduled) -> bool:
    return not ir.is_shared(tensor) and not any(tensor is operand for operand in scheduled.operands)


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
        gathered = nv.ops.set(values[result])
        stored = output = nv.ops.set(gathered)
        scheduled.fusion.add_output(output)
        if move.by_tma:
            stored = output.cache_before(nv.LoadStoreOpType.tma)
            stored.set_memory_type(nv.MemoryType.shared)
            scheduled.buffers[len(scheduled.operands)] = stored
        _declare_layout(kernel, output, move)
        scheduled.operands.append(output)
        accessors |= {ir.name(gathered): move, ir.name(stored): move}
    return accessors


def _define_load(kernel: TileKernel, scheduled: Scheduled, move: Move) -> TensorView:
    free = [-1, kernel.chunk] if kernel.interleaved else [-1]
    shape = [*[-1] * kernel.batch_rank, -1 if move.has_swizzled_axis else 1]
    shape += free if move.has_free_axis else [1] * len(free)
    source = nv.define_tensor(shape, False, NVFUSER_DTYPES[move.dtype])
    scheduled.fusion.add_input(source)
    scheduled.operands.append(source)
    if move.by_tma:
        buffer = nv.ops.set(source)
        loaded = nv.ops.set(buffer)
        ir.set_copy_type(buffer, nv.LoadStoreOpType.tma)
        buffer.set_memory_type(nv.MemoryType.shared)
        scheduled.buffers[len(scheduled.operands) - 1] = buffer
    else:
        loaded = nv.ops.set(source)
    _declare_layout(kernel, source, move)
    return loaded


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
        return nv.ops.broadcast(scheduled.scalars[-1], [True] * (kernel.batch_rank + 2 + kernel.interleaved))
    return ir.apply_op(step.detail, sources, dtype)


def _declare_layout(kernel: TileKernel, tensor: TensorView, move: Move) -> None:
    """Only what vectors and TMA rely on is declared contiguous. The kernel reads every other stride as an argument."""
    logical = tensor.get_logical_domain()
    batch, (swizzled, *free) = logical[: kernel.batch_rank], logical[kernel.batch_rank :]
    inner = [swizzled] if move.is_crossing else free
    allocation = [*batch, *reversed(free), swizzled] if move.is_crossing else logical
    tensor.set_allocation_domain(allocation, False)
    is_unit = move.by_tma or move.vector > 1
    flags = [None if ir.is_broadcast(a) else is_unit and any(a is other for other in inner) for a in allocation]
    ir.set_contiguity(tensor, flags)


def _tile(kernel: TileKernel, tensor: TensorView, whole_rows: bool = False) -> int:
    """-> [grid..., swizzled, chunks, chunk], or [grid..., swizzled, free] with `whole_rows`. Returns the grid's rank."""
    swizzled = kernel.batch_rank
    if kernel.interleaved and not whole_rows:
        tensor.split(swizzled + 1, kernel.tile_free // kernel.chunk)
    else:
        if kernel.interleaved:
            tensor.merge(swizzled + 1, swizzled + 2)
        tensor.split(swizzled + 1, kernel.tile_free)
        if not whole_rows:
            tensor.split(swizzled + 2, kernel.chunk)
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
    if not move.is_crossing:
        return _tile(kernel, tensor, whole_rows=True)
    first = _tile(kernel, tensor, whole_rows=not kernel.interleaved)
    if kernel.interleaved:
        tensor.reorder({-1: -2}).merge(-2, -1)
    row_bytes = kernel.row_bytes(move)
    tensor.split(first, row_bytes // move.itemsize).reorder({-1: -2})  # [boxes, rows, row]
    if kernel.swizzle(move):
        # The index of a 16-byte chunk is XORed with that of its 128-byte line.
        tensor.split(-1, VECTOR_BYTES // move.itemsize).split(-3, 8).split(-3, LINE_BYTES // row_bytes)
        tensor.swizzle(first + 2, first + 4)
    return first


def _schedule_boxes(kernel: TileKernel, scheduled: Scheduled, batch_loads: bool) -> list[TensorView]:
    """Returns the tensors that TMA writes."""
    boxed, loads = [], []
    for operand, buffer in scheduled.buffers.items():
        move = kernel.moves[operand]
        written = scheduled.operands[operand] if move.is_output else buffer
        first = _lay_out_box(kernel, written, move)
        for axis in written.get_loop_domain()[first:]:
            axis.parallelize(nv.ParallelType.tma)
        if move.is_output:
            # The buffer keeps this allocation, while its loops go to the threads that fill it.
            _lay_out_box(kernel, buffer, move)
            for axis in buffer.get_loop_domain()[first:]:
                axis.parallelize(nv.ParallelType.serial)
        else:
            loads.append(buffer)
        buffer.set_allocation_domain(buffer.get_loop_domain(), True)
        if move.is_output:
            ir.reset_loops(buffer)
        boxed.append(written)
    # nvFuser batches loads exactly when they have equally many loop axes.
    depth = max((len(load.get_loop_domain()) for load in loads), default=0)
    for place, load in enumerate(loads):
        for _ in range(depth - len(load.get_loop_domain()) + (place == 1 and not batch_loads)):
            load.split(-1, 1, False)
            for axis in load.get_loop_domain()[-2:]:
                axis.parallelize(nv.ParallelType.tma)
    return boxed


def _spread_over_threads(kernel: TileKernel, tensor: TensorView, move: Move | None) -> None:
    """-> [grid..., step, thread, sub-tile], the sub-tile in the memory order of the operand that it touches."""
    first = _tile(kernel, tensor)
    tensor.split(first + 1, kernel.lanes_free).split(first, kernel.width).split(first, kernel.lanes_swizzled)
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
        if source.definition() is None or ir.is_shared(source) or ir.is_shared(tensor) or not tensor.uses():
            tensor.axis(-1).parallelize(nv.ParallelType.vectorize)
