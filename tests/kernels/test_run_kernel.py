"""The run kernel: its gather, where a vector crosses the end of an axis or a skew, and its programs."""

import re

import pytest
import torch
from cases import Copy, Fusion, Layout, check_case
from support import FP8, T, assert_identical, meta, plan_of, random_bits
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.ir.problem import dense_strides
from tma_transpose.kernels import render
from tma_transpose.runtime.nvrtc import compile_source
from tma_transpose.validators import bank_conflict_ways

# The output's shape, its offset and the wanted run, in elements; then the jump steps that bytes get.
GATHERS = {
    "one axis, any shift": ((40, 201), 0, 64, (1,)),
    "one axis, shifts of half a vector": ((40, 200), 0, 64, (8,)),
    "rows of whole vectors": ((40, 6, 48), 0, 512, (16, 16, 16)),
    "rows of whole vectors, offset": ((40, 6, 48), 4, 512, (4, 4, 4)),
    "a row that ends just past a skew": ((40, 6, 33), 0, 512, (1, 1, 2)),
    "several rows in a vector": ((40, 70, 3), 0, 64, (1, 1)),
    "a halo of rows that moves the steps": ((40, 200, 6), 0, 64, (2, 2)),
    "several axes in a vector": ((40, 30, 2, 3, 2), 0, 128, (2, 2, 2, 4, 8)),
}


@pytest.mark.parametrize("kind", GATHERS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
def test_a_vector_crosses_axes_and_skews(kind, dtype, device):
    shape, offset, run, steps = GATHERS[kind]
    source = Layout(dtype, shape, tuple(dense_strides(shape[::-1]))[::-1], 0)
    target = Layout(dtype, shape, tuple(dense_strides(shape)), offset)
    plan = check_case(Copy(source, target, {"method": "runs", "tile_size1": run, "tile_size2": 16}), device)
    (store,) = plan.kernel.stores
    assert plan.kernel.jump_steps(store) == tuple(min(step, store.vector) for step in steps)


@pytest.mark.parametrize("inner", [(2,), (4,), (2, 2)], ids=str)
@pytest.mark.parametrize(("outer", "offset"), [((136,), 0), ((135,), 0), ((5, 37), 3)], ids=str)
def test_lanes_that_step_over_short_axes_keep_off_each_others_banks(outer, inner, offset, device):
    shape = (64, *outer, *inner)
    source = Layout(torch.int16, shape, tuple(dense_strides(shape[::-1]))[::-1], 0)
    params = {"method": "runs", "tile_size1": 64 * len(outer) ** 2, "tile_size2": 64}
    plan = check_case(Copy(source, dense(torch.int16, shape, offset), params), device)
    assert plan.kernel.loads[0].skew_axis == len(outer) and (offset or bank_conflict_ways(plan) <= 2)


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    "function", [lambda x: x.flip(1), lambda x: torch.cat([x.flip(1), x[:, :3]], 1) + 1], ids=["flip", "cat"]
)
def test_so_do_lanes_that_wrap_around_a_short_axis(function, offset, device, launches):
    def channels_first(x):
        return T(function(x), (0, 3, 1, 2))

    x = torch.randn(9 * 12 * 7 * 16 + offset, device=device).bfloat16()[offset:].view(9, 12, 7, 16)
    params = tt.TransposeParams(method="runs", tile_size1=2048, tile_size2=2048)
    assert_identical(tt.fuse(channels_first, params)(x), channels_first(x))
    assert len(launches) == 1 and bank_conflict_ways(launches[0]) <= 6


@pytest.mark.parametrize("shape", [(40, 9, 26), (40, 301)], ids=str)
@pytest.mark.parametrize("lanes", [4, 6])
def test_lanes_past_a_runs_end_are_idle(lanes, shape, device):
    source = Layout(torch.int16, shape, tuple(dense_strides(shape[::-1]))[::-1], 0)
    params = {"method": "runs", "tile_size1": 80, "tile_size2": 16, "lanes_along_free_side": lanes}
    (store,) = check_case(Copy(source, dense(torch.int16, shape), params), device).kernel.stores
    assert store.group == lanes and store.slots > store.vectors


def banks_of_two_runs(plan):
    """In the gathers, how often lanes that store different runs read one bank."""
    *_, gathers = plan.kernel.shared_accesses()
    by_run = gathers.addresses.reshape(-1, 32 // plan.kernel.stores[0].group, plan.kernel.stores[0].group) // 4 % 32
    return sum(sum(len(set(run)) for run in warp) - len(set(warp.flat)) for warp in by_run)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("function", "columns"),
    [(T, 256), (lambda x: T(x.flip(0)), 256), (lambda x: T(x.roll(3, 0)), 515)],
    ids=["copied", "filled", "filled from odd rows"],
)
def test_shifted_runs_never_meet_in_a_bank(function, columns, dtype, device, launches):
    """They read different rows, so they could not share a word's pass."""
    x = random_bits((301, columns), dtype, device)
    params = tt.TransposeParams(method="runs", tile_size1=128 // dtype.itemsize, tile_size2=64)
    assert_identical(tt.fuse(function, params, strict=True)(x), function(x))
    (plan,) = launches
    assert plan.kernel.stores[0].halo and plan.kernel.stores[0].spacing == 4 // dtype.itemsize
    assert banks_of_two_runs(plan) == 0


@pytest.mark.parametrize(("columns", "is_transposed", "buffers"), [(64, False, 1), (67, False, 2), (64, True, 2)])
def test_a_fill_takes_an_input_that_lies_like_its_own_in_whole_vectors(
    columns, is_transposed, buffers, device, launches
):
    def function(x, residual):
        return T((x.roll(5, 0) + residual).relu())

    x, residual = torch.randn(2, 203, columns, device=device).bfloat16()
    residual = T(residual).T if is_transposed else residual
    assert_identical(
        tt.fuse(function, tt.TransposeParams(method="runs"), strict=True)(x, residual), function(x, residual)
    )
    assert [len(plan.kernel.loads) for plan in launches] == [buffers]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("move", "columns"),
    [(lambda x: pad(x, (1, 15)), 4096), (lambda x: pad(x, (1, 1)), 4110), (lambda x: x[:, ::2], 8224)],
    ids=["shifted vectors", "single elements", "stepped"],
)
def test_but_not_where_that_would_narrow_a_load(move, columns, dtype):
    inputs = [meta(4001, columns, dtype=dtype), meta(4001, 4112, dtype=dtype)]
    plan = plan_of(lambda x, residual: T(move(x) + residual), inputs, method="runs")
    assert [load.is_filled for load in plan.kernel.loads] == [False, True]


def test_the_same_params_suit_a_residual_that_is_copied_and_one_that_is_filled(device, launches):
    def function(x, residual):
        return T(x.roll(5, 0) + residual)

    fused = tt.fuse(function, tt.TransposeParams(method="runs", use_tma_load=True), strict=True)
    for columns in (67, 64):
        x, residual = torch.randn(2, 200, columns, device=device).bfloat16()
        assert_identical(fused(x, residual), function(x, residual))
    assert [plan.kernel.bulk for plan in launches] == [True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, amax: tt.cast_transpose(x, torch.float8_e4m3fn, amax=amax),
        lambda x, y, amax: T(torch.where(torch.ones_like(x, dtype=torch.bool).tril(), x, y)),
        lambda x, y, amax: T(x.tril()),
    ],
    ids=["amax", "where", "tril"],
)
def test_a_linear_copy_is_refused_where_the_fill_must_take_every_input(function):
    inputs = [meta(2001, 1470), meta(2001, 1470), meta(dtype=torch.float32)]
    assert all(load.is_filled for load in plan_of(function, inputs, method="runs").kernel.loads)
    with pytest.raises(tt.InvalidParams, match="a linear copy can load none"):
        plan_of(function, inputs, method="runs", use_tma_load=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
@pytest.mark.parametrize("move", [lambda x: x + 1, lambda x: x.flip(1)], ids=["copied", "filled"])
@pytest.mark.parametrize(("start", "length"), [(0, 32), (3, 32), (0, 20)])
def test_short_rows_that_stay_innermost_are_gathered_as_vectors(start, length, move, dtype, device, launches):
    """Unless a vector would cross the end of a row."""

    def function(x):
        return T(move(x), (0, 2, 1, 3))

    x = random_bits((5, 7, 37, start + length), dtype, device)[..., start:]
    params = tt.TransposeParams(method="runs", tile_size1=256, tile_size2=256)
    assert_identical(tt.fuse(function, params, strict=True)(x), function(x))
    (plan,) = launches
    (store,) = plan.kernel.stores
    assert len(store.order) > 1 and bool(store.alignments[0]) == (length == 32)


def dense(dtype, shape, offset=0):
    return Layout(dtype, shape, tuple(dense_strides(shape)), offset)


HALF, FLOAT = torch.bfloat16, torch.float32
# The inputs, which are summed; and each output's dtype and order of axes.
PROGRAMS = {
    "two inputs": ([dense(HALF, (131, 67)), dense(HALF, (131, 67), 3)], [(HALF, (1, 0))]),
    "both layouts, with a halo each way": ([dense(HALF, (131, 197)), dense(FLOAT, ())], [(FP8, (0, 1)), (FP8, (1, 0))]),
    "a wider output": ([dense(torch.int8, (201, 48))], [(torch.float64, (1, 0)), (FLOAT, (0, 1))]),
    "a narrower output": ([dense(torch.float64, (3, 333), 1)], [(torch.int8, (1, 0)), (HALF, (0, 1))]),
    "a bias each way": ([dense(HALF, (5, 67, 49)), dense(HALF, (67, 1)), dense(FLOAT, (49,), 1)], [(HALF, (0, 2, 1))]),
    "an input that lies as the output": (
        [dense(HALF, (3, 72, 131)), Layout(HALF, (72, 131), (1, 72), 1)],
        [(HALF, (0, 2, 1))],
    ),
    "tiny matrices": ([dense(FLOAT, (700, 3, 3))] * 2, [(FLOAT, (0, 2, 1)), (HALF, (2, 1, 0))]),
}


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize("bulk", [False, True])
def test_it_carries_a_program(kind, bulk, device):
    inputs, outputs = PROGRAMS[kind]
    steps = [("neg", (0,)), *(("add", (len(inputs) + n - 1, n)) for n in range(1, len(inputs)))]
    stored = [(len(inputs) + len(steps) - 1, dtype, dims) for dtype, dims in outputs]
    params = {"method": "runs", "tile_size1": 32, "tile_size2": 32, "use_tma_load": bulk}
    plan = check_case(Fusion(inputs, steps, stored, params, False), device)
    assert plan.params.method == "runs" and ("halo" not in kind or all(plan.kernel.halo))


@pytest.mark.parametrize("bulk", [False, True])
def test_a_bias_passes_l1_and_what_is_read_once_does_not(bulk):
    plan = plan_of(torch.add, [meta(4096, 1025), meta(1025)], method="runs", use_tma_load=bulk)
    ptx = compile_source(render(plan.kernel, plan.gpu).text, plan.gpu.capability).ptx
    assert set(re.findall(r"cp\.async\.(ca|cg|bulk)\.", ptx)) == {"ca", "bulk" if bulk else "cg"}


def test_a_result_in_place_does_not_race_with_a_neighbours_halo(device, launches):
    x = torch.randn(301, 1001, device=device)
    out_t, expected = torch.empty(1001, 301, device=device), x * 2
    tt.cast_transpose(x, torch.float32, 2.0, out=(x, out_t))
    assert torch.equal(x, expected) and torch.equal(out_t, expected.T) and any(launches[0].kernel.halo)


@pytest.mark.parametrize(
    ("shape", "dtype", "function"),
    [
        ((3000, 2, 2), torch.uint8, T),
        ((2,) * 17, torch.int16, lambda x: T(x, tuple(range(17))[::-1])),
        ((600, 701, 1), torch.uint8, lambda x: x.expand(-1, -1, 3).contiguous()),
    ],
)
def test_tiny_matrices_many_axes_and_repeats_are_its_work(shape, dtype, function, device, launches):
    x = random_bits(shape, dtype, device)
    assert_identical(tt.fuse(function, strict=True)(x), function(x))
    assert launches.names == ["tma_transpose_runs"]


def test_it_plans_as_many_axes_as_torch_has():
    plan = plan_of(lambda x: T(x, tuple(range(28))[::-1]), [meta(*[2] * 28, dtype=torch.uint8)])
    assert len(plan.kernel.tile) == 28
