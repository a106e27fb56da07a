"""Turns complete parameters into the plan of a run kernel, or says which of them are illegal."""

from dataclasses import replace
from math import prod

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two, round_up
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.division import gathered, has_input_to_copy, needs_fill
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.fill_plan import plan_fill
from tma_transpose.planning.gpu import (
    MAX_GRID,
    MAX_THREADS_PER_BLOCK,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    WORD_BYTES,
    Gpu,
)
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import Load, RunKernel, Store
from tma_transpose.planning.sides import along_output, repeats_first, tma_obstacle

MAX_FILL_THREADS = 512  # each may then have 128 registers
MAX_STORES_PER_THREAD = 8


def runs_obstacle(problem: Problem) -> str | None:
    problem = gathered(problem)
    for operand in problem.outputs:
        if operand.strides[operand.axes_inside_out[0]] != 1:
            return f"{operand.name} has no contiguous axis"
    filled = [any(operand.strides) for operand in problem.inputs if operand.role == "filled"]
    return None if any(any(operand.strides) for operand in problem.inputs) and all(filled) else "no input has an axis"


def leaders(problem: Problem) -> tuple[Operand, Operand]:
    """The input with most elements, and an output that lies across it if any does."""
    source = max(problem.inputs, key=lambda operand: problem.bytes_of(operand) // operand.itemsize)
    return source, max(problem.outputs, key=lambda operand: operand.axes_inside_out != source.axes_inside_out)


def tile_extents(problem: Problem, output_run: int, input_run: int) -> tuple[int, ...]:
    """A tile that holds about that many neighbouring elements of each side."""
    (source, target), extents = leaders(problem), [1] * len(problem.sizes)
    for operand in (operand for operand in problem.operands if operand is source or operand.is_tiled):
        wanted = (
            output_run if operand is not source and operand.axes_inside_out == target.axes_inside_out else input_run
        )
        inside = 1
        for axis in operand.axes_inside_out:
            # A run's outermost axis is cut at a power of two, which keeps whole sectors and banks in step.
            rows = ceil_div(wanted, inside)
            extent = max(ceil_power_of_two(rows) if inside > 1 else rows, extents[axis])
            # An axis that would leave a sliver for a second tile is taken whole, which joins its rows into one run.
            # Not one that changes, for which each length would then need a kernel.
            longest_whole = extent - 1 if axis == problem.changing_axis else 2 * extent - 1
            extents[axis] = extent if problem.is_cut(axis, longest_whole) else problem.sizes[axis]
            if problem.is_cut(axis, extents[axis]):
                break
            inside *= extents[axis]
    return tuple(extents)


def with_free_rows(problem: Problem, tile: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """At least that many along an outer axis that no window tests, for a fill's threads to take their rows from."""
    if rows == 1:
        return tile
    windows = [operand.window for operand in problem.inputs if operand.window]
    outer = (axis for axis in problem.outputs[0].axes_inside_out if tile[axis] == 1 and problem.sizes[axis] >= rows)
    free = next((axis for axis in outer if not any(window.tests_along(axis) for window in windows)), None)
    return tuple(rows if axis == free else extent for axis, extent in enumerate(tile))


def plan_runs(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    if obstacle := runs_obstacle(problem):
        raise InvalidParams(f"method='runs' does not apply: {obstacle}. Leave `method` to the heuristic.")
    given, rest = params.given(), gathered(problem)
    source, target = leaders(rest)
    tile = tile_extents(rest, given["tile_size1"], given["tile_size2"])
    tile = with_free_rows(problem, tile, params.sub_tile_width or 1)
    kernel = lay_out(rest, tile, SECTOR_BYTES if params.whole_sectors else VECTOR_BYTES)
    if lanes := params.lanes_along_free_side:
        if lanes > WARP:
            raise InvalidParams(f"lanes_along_free_side={lanes} must be at most the warp's {WARP} lanes.")
        kernel = replace(kernel, stores=tuple(replace(s, lanes=min(lanes, s.vectors)) for s in kernel.stores))
    halo = kernel.halo
    tiles = [ceil_div(size + extra, extent) for size, extra, extent in zip(problem.sizes, halo, tile, strict=True)]
    if prod(tiles) > MAX_GRID[0]:
        raise Unsupported(f"it takes {prod(tiles)} tiles, and a grid holds {MAX_GRID[0]}")
    leader = target if params.tile_order == "output" else source
    axes = repeats_first(problem, gpu, _all_axes(leader))
    order = tuple(axis for axis in axes if problem.is_cut(axis, tile[axis])) or (0,)
    x, y, *outer = *(tiles[axis] for axis in order), 1
    is_flat = y > MAX_GRID[1] or prod(outer) > MAX_GRID[2]
    threads = round_up(ceil_div(kernel.most_vectors, given["chunks_per_thread"]), WARP)
    if needs_fill(problem):
        if params.elements_per_chunk is None:  # as in the parameters of another length, which had no fill
            raise InvalidParams("these inputs are loaded through registers, which takes elements_per_chunk.")
        fill = plan_fill(problem, rest, kernel, params.elements_per_chunk, given["chunks_per_thread"])
        kernel, threads = (
            replace(kernel, fill=fill, wide_indices=problem.needs_wide_indices),
            _fill_threads(fill, kernel),
        )
    if given["use_tma_load"] and not has_input_to_copy(problem):
        raise InvalidParams("use_tma_load=True, but a linear copy can load none of its inputs. Drop it.")
    if threads > MAX_THREADS_PER_BLOCK:
        raise InvalidParams(
            f"chunks_per_thread={params.chunks_per_thread} needs {threads} threads for a tile of {tile}, "
            f"and a block holds {MAX_THREADS_PER_BLOCK}. Raise it, or use a smaller tile."
        )
    tiled = along_output(problem)
    notes = tuple(filter(None, (tma_obstacle(tiled, operand, gpu) for operand in tiled.operands)))
    kernel = replace(
        kernel,
        bulk=given["use_tma_load"] and any(load.order and not load.is_filled for load in kernel.loads),
        grid_order=order,
        flat_grid=is_flat,
        threads=threads,
        cache_policy=given["cache_policy"],
    )
    grid = (prod(tiles), 1, 1) if is_flat else (x, y, prod(outer))
    return Plan(problem, params, gpu, kernel, grid, (None,) * len(problem.operands), notes)


def _fill_threads(fill: Fill, kernel: RunKernel) -> int:
    """One for each sub-tile, unless that is too many for a block, or too few for the stores."""
    steps = ceil_div(fill.sub_tiles, MAX_FILL_THREADS)
    storing = min(ceil_div(kernel.most_vectors, MAX_STORES_PER_THREAD), MAX_FILL_THREADS)
    return round_up(max(ceil_div(fill.sub_tiles, steps), storing), WARP)


def lay_out(problem: Problem, tile: tuple[int, ...], granule: int) -> RunKernel:
    """A tile's runs and their places in shared memory, with nothing yet about the launch."""
    lanes = _all_axes(leaders(problem)[0])
    stores = [_store(problem, operand, tile, granule, lanes) for operand in problem.outputs]
    halo = tuple(max(store.halo * (store.order[-1] == axis) for store in stores) for axis in range(len(tile)))
    loads = tuple(_load(problem, operand, tile, halo, stores) for operand in problem.inputs)
    pairs = list(zip(problem.inputs, loads, strict=True))
    stores = [replace(s, alignments=tuple(_alignment(problem, *pair, s) for pair in pairs)) for s in stores]
    stores = [replace(store, spacing=_spacing(store, tile, loads)) for store in stores]
    return RunKernel(problem.program, tile, halo, loads, tuple(stores), problem.needs_wide_indices)


def run_rank(problem: Problem, operand: Operand, tile: tuple[int, ...]) -> int:
    """How many of the operand's innermost axes are contiguous within the tile."""
    inner, *outer = operand.axes_inside_out
    rank = 1
    for axis in outer:
        is_adjacent = operand.strides[axis] == operand.strides[inner] * problem.sizes[inner]
        if problem.is_cut(inner, tile[inner]) or not is_adjacent or tile[axis] == 1:
            break
        inner, rank = axis, rank + 1
    return rank


def starts_aligned(problem: Problem, operand: Operand, tile: tuple[int, ...], rank: int, unit: int) -> bool:
    """Whether every run of every tile starts a multiple of `unit` bytes from an aligned address."""
    return operand.alignment == VECTOR_BYTES and _run_pitch(problem, operand, tile, rank) % unit == 0


def _run_pitch(problem: Problem, operand: Operand, tile: tuple[int, ...], rank: int) -> int:
    """The most bytes that divide the distance between any two runs."""
    last, *outer = operand.axes_inside_out[rank - 1 :]
    steps = [operand.strides[axis] for axis in outer]
    if problem.is_cut(last, tile[last]):
        steps.append(operand.strides[last] * tile[last])
    return gcd(*steps) * operand.itemsize


def _all_axes(operand: Operand) -> list[int]:
    """Its own from the inside out, then those along which it is broadcast."""
    return [
        *operand.axes_inside_out,
        *(axis for axis, stride in reversed(list(enumerate(operand.strides))) if not stride),
    ]


def _store(problem: Problem, operand: Operand, tile: tuple[int, ...], granule: int, lanes: list[int]) -> Store:
    order = tuple(operand.axes_inside_out[: run_rank(problem, operand, tile)])
    extents, pitch = tuple(tile[axis] for axis in order), _run_pitch(problem, operand, tile, len(order))
    shift_step, halo = max(gcd(operand.alignment, pitch) // operand.itemsize, 1), 0
    if operand.alignment == VECTOR_BYTES and pitch % granule == 0:
        granule = 0
    elif problem.changing_axis in order:
        shift_step = 1  # serves every length
    # Only tiles that all shift by the same amount can hand their ends to their neighbours.
    if granule and problem.is_cut(order[-1], extents[-1]) and prod(extents) * operand.itemsize % granule == 0:
        halo = ceil_div(granule // operand.itemsize - shift_step, prod(extents[:-1]))
    across = tuple(axis for axis in lanes if axis not in order)
    return Store(operand.name, operand.dtype, order, extents, across, granule, shift_step, halo)


def _spacing(store: Store, tile: tuple[int, ...], loads: tuple[Load, ...]) -> int:
    """How many runs apart a warp's groups lie, so that each reads other words of the inputs.

    Runs that are shifted differently read different rows, so two in one word would queue at its bank. Where the rows
    are unaligned, the shifts scatter the runs over the banks whatever their spacing.
    """
    crossing = [load for load in loads if store.granule and store.across and load.order[:1] == store.across[:1]]
    in_step = [load for load in crossing if gcd(*(load.shared_strides[a] for a in store.order)) % VECTOR_BYTES == 0]
    in_word = max((ceil_div(WORD_BYTES, load.itemsize) for load in in_step), default=1)
    return gcd(in_word, prod(tile[axis] for axis in store.across))


def _load(
    problem: Problem, operand: Operand, tile: tuple[int, ...], halo: tuple[int, ...], stores: list[Store]
) -> Load:
    order, itemsize = tuple(operand.axes_inside_out), operand.itemsize
    extents = tuple(
        size + more if stride else 1 for size, more, stride in zip(tile, halo, operand.strides, strict=True)
    )
    if not order:
        return Load(operand.name, operand.dtype, order, extents, operand.strides)
    rank = run_rank(problem, operand, tile)
    is_aligned = starts_aligned(problem, operand, tile, rank, VECTOR_BYTES) and not halo[order[rank - 1]]
    reader = max(stores, key=lambda store: store.order[0] != order[0])
    steps = [(store.order[store.lane_step[0]], store.lane_step[1]) for store in stores]
    (gathered, period), skew_axis = steps[stores.index(reader)], -1
    may_skew = all(gathered not in s.order or own == (gathered, period) for s, own in zip(stores, steps, strict=True))
    after_gathered = next(iter(reader.order[reader.order.index(gathered) + 1 :]), None)
    strides, rows, inside = [0] * len(tile), extents[order[rank - 1]], itemsize
    for place, axis in enumerate(order):
        # Where the gathered axis is too short for a skew, the lanes spread along the next. So its rows are set apart.
        is_crowded = skew_axis < 0 and strides[gathered] > itemsize and strides[gathered] * period % 64 == 0
        is_spread = (
            is_crowded and axis == after_gathered and gcd(inside, extents[gathered] * strides[gathered]) % 32 == 0
        )
        if is_spread and place < rank:
            rank, rows = place, extents[order[place - 1]]
            is_aligned &= all(operand.strides[a] * itemsize % VECTOR_BYTES == 0 for a in order[rank:])
        extent, stride, slack = extents[axis], inside, 0 if is_aligned else VECTOR_BYTES - itemsize
        if place >= rank:
            stride += slack + (operand.strides[axis] * itemsize - inside - slack) % VECTOR_BYTES
            is_across = axis in (reader.order[:-1] if reader.order[0] in order else reader.order)
            if (is_across or is_spread) and stride % 32 == 0:
                stride += VECTOR_BYTES  # a warp gathers across this axis, so its rows must not share banks
        strides[axis] = stride if extent > 1 or place < rank else 0
        inside += (extent - 1) * stride
        # Neighbouring lanes gather from rows one vector apart. An odd count of 16 bytes puts them in different banks.
        if axis == gathered and may_skew and place > 0 and extent >= 2 * period and stride * period % 32 == 0:
            skew_axis = axis
            inside += (extent - 1) // period * VECTOR_BYTES
            if place < rank:
                rank, rows = place + 1, period
                is_aligned &= all(operand.strides[a] * itemsize % VECTOR_BYTES == 0 for a in order[rank:])
    vectors = ceil_div(rows * strides[order[rank - 1]] + (0 if is_aligned else VECTOR_BYTES - itemsize), VECTOR_BYTES)
    layout = order, extents, tuple(strides), rank, rows, vectors, skew_axis, period
    if operand.role == "filled":
        shifting = sum(operand.strides[axis] * itemsize % VECTOR_BYTES > 0 for axis in order)
        filled = Load(operand.name, operand.dtype, *layout, is_filled=True)
        return replace(filled, first_byte=operand.offset % VECTOR_BYTES, shifting_rank=shifting)
    is_ragged = gcd(operand.alignment, problem.span_of(operand) * itemsize) < VECTOR_BYTES
    # The L2 serves a single sector to any number of blocks in time.
    is_repeated = (
        not operand.is_tiled and operand is not leaders(problem)[0] and prod(extents) * itemsize > SECTOR_BYTES
    )
    return Load(operand.name, operand.dtype, *layout, is_ragged, is_repeated)


def _alignment(problem: Problem, operand: Operand, load: Load, store: Store) -> int:
    """Of the load's elements for one vector of the store, where they lie side by side and are worth one access."""
    piece, outer = 1, store.order  # the elements of a run that lie side by side, and the axes beyond those
    for axis, extent in zip(store.order, store.extents, strict=True):
        if axis == load.skew_axis or load.shared_strides[axis] != piece * load.itemsize:
            break
        piece, outer = piece * extent, outer[1:]
    if store.vector == 1 or (outer and gcd(piece, store.shift_step) < store.vector):
        return 0
    steps = [store.shift_step, *(operand.strides[axis] for axis in (*outer, *store.across))]
    if problem.is_cut(store.order[-1], store.extents[-1]):
        steps.append(operand.strides[store.order[-1]] * store.extents[-1])
    alignment, length = gcd(operand.alignment, gcd(*steps) * load.itemsize), store.vector * load.itemsize
    return alignment if length >= VECTOR_BYTES or alignment == length else 0
