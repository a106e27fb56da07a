import json
from math import prod

import pytest
import torch
from support import FP8, ONE_OF_EACH_SIZE, SETTINGS, T, meta, plan_of, run_python, summed
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.heuristics.candidates import price
from tma_transpose.heuristics.pace import Pace
from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.expressions import Expressions, TensorInfo
from tma_transpose.ir.problem import Operand, Problem, Program, Step
from tma_transpose.perf.workloads import parse_workload, read_workloads
from tma_transpose.planning.gpu import H100, KNOWN_GPUS, Gpu
from tma_transpose.planning.plan import arena_bytes


def by_tma(plan):
    return {move.name: plan.kernel.swizzle(move) for move in plan.kernel.moves if move.by_tma}


def copy_plan(shape, dims, dtype=torch.bfloat16, **params):
    return plan_of(lambda x: x.permute(dims).contiguous(), [meta(*shape, dtype=dtype)], **params)


@pytest.mark.parametrize("n_outputs", [1, 2, 3])
@pytest.mark.parametrize("n_inputs", [1, 2, 3, 5])
def test_the_count_rule_picks_the_side(n_inputs, n_outputs):
    plan = plan_of(*summed(n_inputs, n_outputs, (4096, 4096)))
    loads, stores = (
        [f"{side} {n}" for n in range(count)] for side, count in (("input", n_inputs), ("output", n_outputs))
    )
    assert plan.params.is_output_smem_transpose == plan.params.use_tma_store == (n_inputs > n_outputs)
    if n_inputs > n_outputs:
        assert by_tma(plan) == dict.fromkeys(loads, 0) | dict.fromkeys(stores, 128)
    else:
        assert by_tma(plan) == dict.fromkeys(loads, 128)


def test_a_bias_and_a_scale_do_not_count():
    inputs = [meta(1024, 2048), meta(1, 2048), meta(1024, 1), meta()]
    plan = plan_of(lambda x, a, b, c: T((x + a + b) * c), inputs)
    assert plan.params.is_output_smem_transpose is False
    assert by_tma(plan) == {"input 0": 128}


def test_in_mixed_layouts_the_smaller_group_is_swizzled():
    x = meta(4096, 4096)
    residual = plan_of(lambda x, y: T(x) + y, [x, meta(4096, 4096)])
    assert residual.params.is_output_smem_transpose is False
    assert [name for name, swizzle in by_tma(residual).items() if swizzle] == ["input 0"]
    both = plan_of(lambda x: [q := x.to(FP8), T(q)], [x])
    assert both.params.is_output_smem_transpose is True
    assert [name for name, swizzle in by_tma(both).items() if swizzle] == ["output 1"]


@pytest.mark.parametrize("n_inputs", [1, 2])
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[1:])
def test_inputs_are_read_in_256_byte_rows_and_a_swizzled_box_is_at_most_a_line(dtype, n_inputs):
    plan = plan_of(*summed(n_inputs, 1, (4096, 4096), dtype))
    (swizzled,) = (m for m in plan.tensor_maps if m and m.swizzle)
    assert swizzled.box[0] * dtype.itemsize == swizzled.swizzle == min(plan.params.tile_size2 * dtype.itemsize, 128)
    assert (plan.params.tile_size1 if n_inputs > 1 else plan.params.tile_size2) * dtype.itemsize == 256


def test_faster_memory_gets_more_resident_blocks():
    blocks = [plan_of(*summed(1, 1, (16384, 16384)), gpu).params.resident_blocks for gpu in KNOWN_GPUS.values()]
    assert blocks[0] < blocks[1] < blocks[2]


def test_a_tensor_that_fits_in_l2_runs_in_one_wave():
    plan = plan_of(*summed(1, 1, (2048, 2048), torch.bfloat16))
    assert prod(plan.grid) <= H100.multiprocessors * H100.resident_blocks(plan.kernel.threads, plan.shared_bytes)
    assert plan.params.cache_policy == "evict_first"


def test_more_inputs_share_the_budget():
    one, eight = (prod(plan_of(*summed(n, 8, (4096, 4096))).kernel.tile) for n in (1, 8))
    assert eight < one and 8 * eight * 4 <= 32 * 1024


@pytest.mark.long
@pytest.mark.parametrize(("n_inputs", "n_outputs"), [(64, 1), (65, 1), (100, 1), (127, 1), (1, 100), (60, 60)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_many_operands_get_tiles_that_fit(n_inputs, n_outputs, dtype):
    plan = plan_of(*summed(n_inputs, n_outputs, (512, 512), dtype))
    assert min(plan.params.tile_size1, plan.params.tile_size2) >= 1
    assert 0 < arena_bytes(plan.kernel.buffers) <= H100.shared_bytes_per_block


def test_no_tensor_inputs():
    problem = Problem((8,), (Operand(True, 0, "float32", (1,)),), Program((Step("constant", "float32"),), (0,)))
    with pytest.raises(tt.Unsupported, match="no tensor inputs"):
        tt.heuristics.choose_params(problem, H100)


def test_an_empty_store_list_turns_the_side_or_is_refused():
    fd, inputs = summed(2, 1, (1023, 1024))
    assert plan_of(fd, inputs).params.is_output_smem_transpose is False
    with pytest.raises(tt.InvalidParams, match=r"swizzled TMA stores empty \(output 0: its pitch of 4092 bytes"):
        plan_of(fd, inputs, is_output_smem_transpose=True)


def test_an_empty_load_list_turns_the_side_or_is_refused():
    fd, inputs = summed(1, 2, (4096, 5119))
    assert SETTINGS["TFT"].items() <= plan_of(fd, inputs, method="tma").params.given().items()
    with pytest.raises(tt.InvalidParams, match=r"swizzled TMA loads empty \(input 0: its pitch of 20476 bytes"):
        plan_of(fd, inputs, is_output_smem_transpose=False)


def test_with_both_pitches_odd_only_a_small_tensor_uses_registers():
    assert plan_of(*summed(2, 1, (4095, 4097))).params.method == "runs"
    assert plan_of(*summed(2, 1, (255, 257))).params.method == "registers"
    assert copy_plan((4095, 4097), (1, 0)).params.method == "runs"


@pytest.mark.parametrize(("width", "swizzle"), [(8, 32), (16, 64), (32, 128)])
def test_a_narrow_axis_gets_a_narrow_swizzle(width, swizzle):
    assert by_tma(plan_of(*summed(1, 2, (65536, width)), method="tma")) == {"input 0": swizzle}


@pytest.mark.parametrize("gpu", KNOWN_GPUS)
@pytest.mark.parametrize(
    "workload", [w for w in read_workloads() if w.group in ("aligned", "fused")], ids=lambda w: w.name
)
@pytest.mark.nvfuser
def test_aligned_and_fused_workloads_are_ours_through_the_flag(workload, gpu):
    inputs = workload.inputs("meta")
    plan = plan_of(workload.operation.definition(workload.dims, inputs), inputs, KNOWN_GPUS[gpu])
    assert plan.params.method in ("tma", "registers") and all("broadcast" in note for note in plan.notes)


@pytest.mark.parametrize("setting", SETTINGS)
def test_complete_parameters_paste_back(setting):
    plan = plan_of(*summed(2, 1), **SETTINGS[setting])
    pasted = eval(repr(plan.params), {"TransposeParams": tt.TransposeParams})
    assert plan_of(*summed(2, 1), **pasted.given()) == plan


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (
            {"tile_size2": 48, "tile_size1": 128, "lanes_along_free_side": 8},
            "A swizzle needs 16, 32, 64 or a multiple of 128",
        ),
        ({"tile_size1": 20}, "tile_size1=20 must be a multiple of"),
        ({"tile_size1": 512, "interleave_rows": False}, "box spans 512 elements"),
        ({"tile_size1": 256, "tile_size2": 256}, "262152 bytes of shared memory"),
        ({"elements_per_chunk": 3}, "must be a power of two"),
        ({"lanes_along_free_side": 5}, "must divide the warp's 32 lanes"),
        ({"chunks_per_thread": 7}, "chunks_per_thread=7"),
        ({"method": "registers", "use_tma_load": True}, "has no use for use_tma_load=True"),
        ({"method": "registers", "cache_policy": "evict_last"}, "only TMA copies take an L2 policy"),
        ({"method": "fast"}, "choose from 'tma', 'registers', 'runs'"),
        ({"use_tma_load": 1}, "choose from False, True"),
        ({"tile_size1": 64.0}, "give an integer"),
    ],
)
def test_illegal_parameters_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        copy_plan((4096, 4096), (1, 0), torch.float32, **params)


def test_a_field_that_the_heuristics_method_cannot_take_gets_another_method():
    assert copy_plan((601, 1001), (1, 0), method="registers") == copy_plan((601, 1001), (1, 0))
    assert copy_plan((601, 1001), (1, 0), chunks_per_thread=7).params.method == "runs"
    for shape in ((601, 1001), (4096, 4099)):  # the second's own method stores by TMA, and loads without
        assert copy_plan(shape, (1, 0), torch.float32, cache_policy="evict_last").params.method == "runs"


def test_tiny_matrices_go_to_the_run_kernel_or_else_to_the_fallback():
    assert plan_of(*summed(2, 1, (10**6, 4, 4))).params.method == "runs"
    with pytest.raises(tt.Unsupported, match="batch of 4 x 4 matrices"):
        plan_of(lambda x, out: out[..., ::2].copy_(x.mT), [meta(10**6, 4, 4), meta(10**6, 4, 9)[..., :8]])
    assert plan_of(*summed(2, 1, (10**6, 4, 4)), method="registers").kernel.batch_rank == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (0, 0, 0, 3)])
def test_a_pad_that_leaves_an_odd_pitch_takes_the_run_kernel_with_whole_vectors(widths, dtype):
    fill = plan_of(lambda x: T(pad(x, widths)), [meta(8192, 4096, dtype=dtype)]).kernel.fill
    assert [move.vector * move.itemsize for _, move in fill.moves if move.role == "values"] == [16]


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: T(torch.stack([x.roll(1191, 2), x * 2], 1), (0, 1, 2, 4, 3)), (6, 16, 2048, 80), torch.float32),
        (lambda x: T(x.flip(0, 1), (0, 3, 2, 1)), (10, 1500, 12, 80), torch.float32),
        (lambda x: T(x.roll(1, 1), (0, 2, 1)), (16688, 112, 16), torch.float16),
    ],
)
def test_windows_whose_rows_fit_a_box_badly_take_the_run_kernel(function, shape, dtype):
    inputs = [meta(*shape, dtype=dtype)]
    assert plan_of(function, inputs, method="tma").params.use_tma_store
    assert plan_of(function, inputs, KNOWN_GPUS["h200"]).params.method == "runs"


@pytest.mark.parametrize("gpu", ["h100", "h200"])
@pytest.mark.parametrize(
    "job",
    [
        ("150 224 298 3", "0 3 2 1", "bfloat16", "repeat:1:2"),
        ("199 224 224 3", "0 1 3 2", "bfloat16", "interleave:3:3+affine"),
        ("4 256 224 298", "0 3 2 1", "uint8", "join:2:149:33:29+repeat:1:2"),
        ("300 224 298 3", "0 3 2 1", "uint8", "join:3:2:3:1+join:1:165:94"),
    ],
)
def test_one_kernel_is_priced_below_rearranging_and_then_transposing(job, gpu):
    def seconds(function, inputs):
        plan = plan_of(function, inputs, KNOWN_GPUS[gpu])
        return (1 + price(plan)) * Pace(plan).seconds

    workload = parse_workload(*job)
    inputs, dims = workload.inputs("meta"), workload.dims
    rearrange = workload.operation.ours(tuple(sorted(dims)))
    two = seconds(rearrange, inputs) + seconds(lambda x: T(x, dims), rearrange(*inputs))
    assert seconds(workload.operation.ours(dims), inputs) < two


@pytest.mark.parametrize("rows", [8191, 8192])
def test_long_filled_rows_are_padded_for_a_transpose(rows):
    (load,) = plan_of(lambda x: T(x.roll(5, 1)), [meta(rows, 4097, dtype=torch.bfloat16)]).kernel.loads
    assert load.is_filled and max(load.shared_strides) % 16 == 0


def test_a_side_with_only_windows_is_never_the_one_that_tma_swizzles():
    def function(x):
        return T(x.flip(0))

    assert plan_of(function, [meta(512, 512)], method="tma").params.is_output_smem_transpose
    with pytest.raises(tt.InvalidParams, match="list of swizzled TMA loads empty"):
        plan_of(function, [meta(512, 512)], is_output_smem_transpose=False)


@pytest.mark.parametrize(
    ("shape", "method"),
    [
        ((8192, 8192), "tma"),
        ((1000, 1000), "tma"),
        ((8200, 8200), "runs"),  # large, and its rows cut sectors
        ((2**21, 32), "tma"),
        ((2**21, 16), "runs"),
        ((4096, 4001), "runs"),
        ((255, 257), "registers"),
        ((101, 512), "tma"),  # small, so its odd side takes plain stores
        ((8191, 8192), "runs"),
        ((5, 2**17), "runs"),
    ],
)
def test_which_kernel_serves_a_copy(shape, method):
    assert copy_plan(shape, (1, 0)).params.method == method


@pytest.mark.parametrize(("shape", "all_at_once"), [((64, 1024, 64), True), ((150, 1024, 40), False)])
def test_a_tensor_in_l2_is_capped_only_if_its_tiles_need_a_second_wave(shape, all_at_once):
    plan = copy_plan(shape, (0, 2, 1), torch.float32)
    assert plan.params.method == "tma" and plan.problem.moved_bytes <= H100.l2_bytes
    assert (plan.params.resident_blocks is None) == (plan.params.cache_policy == "evict_first") == all_at_once


def test_a_single_axis_fills_a_tile():
    assert plan_of(lambda x: x * 2, [meta(8192, 8192)]).kernel.threads == 256


def test_a_gather_across_several_axes_spreads_over_the_banks():
    assert tt.validators.bank_conflict_ways(copy_plan((9, 16, 870560), (2, 1, 0), torch.float16)) <= 6  # 18 unpadded


def test_the_run_kernel_needs_runs_to_store():
    with pytest.raises(tt.InvalidParams, match="no contiguous axis"):
        plan_of(lambda x, out: out[:, ::2].copy_(x.T), [meta(64, 64), meta(64, 128)], method="runs")


@pytest.mark.parametrize(("shape", "methods"), [((8191, 8193), 1), ((8192, 8192), 1), ((701, 1024), 2)])
def test_explain_shows_the_runners_up_and_their_prices(shape, methods):
    inputs = [meta(*shape)]
    found = tt.explain(T, inputs)
    plans, prices = zip(*((plan_of(T, inputs, **p.given()), price) for p, price in found.candidates), strict=True)
    assert plans[0] == found.plan and len({plan.kernel for plan in plans}) == 4
    assert len({plan.params.method for plan in plans}) == methods
    assert 0 < prices[0] <= prices[1] <= prices[2] <= prices[3] < 1 and prices[0] < prices[3]
    assert str(found).count("price 0.") == 4
    assert [one["price"] for one in json.loads(found.to_json())["candidates"]] == list(prices)


def test_a_dear_operation_gets_a_smaller_tile():
    cheap, dear = (
        plan_of(lambda x, f=f: T(f(x)), [meta(1024, 1024, dtype=torch.half)]) for f in (torch.neg, torch.sin)
    )
    assert prod(dear.kernel.tile) < prod(cheap.kernel.tile)


@pytest.mark.parametrize(("rows", "width"), [(4096, 2), (4097, 1)])
def test_a_thread_that_follows_stages_takes_two_rows_where_they_pair_up(rows, width):
    plan = plan_of(lambda x: torch.constant_pad_nd(x, (0, 48)), [meta(rows, 80, dtype=torch.half)])
    assert (plan.kernel.width, plan.kernel.threads) == (width, 128)


def test_an_older_gpu_is_refused():
    with pytest.raises(tt.Unsupported, match=r"A100 has compute capability 8\.0"):
        plan_of(*summed(1, 1), Gpu("A100", (8, 0), 108, 2e12, 40 * 2**20))


def test_limits_are_refused_before_planning():
    expressions, tensor = Expressions(), TensorInfo((64, 64), (64, 1), "float32")
    stores = [(expressions.load(place, tensor), tensor) for place in range(65)]
    with pytest.raises(tt.Unsupported, match="130 tensors, or different views of them, and the limit is 128"):
        Analysis(expressions.problem(stores), ())


def test_a_function_past_the_limit_is_two_kernels():
    found = tt.explain(*summed(130, 1))
    assert len(found.kernels) == 2 and not found.left_to_pytorch


def test_planning_and_validation_load_neither_torch_nor_nvfuser():
    code = """
import sys, tma_transpose as tt
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.ir.problem import Operand, copy_problem
x, out = Operand(False, 0, "float32", (1, 4096)), Operand(True, 0, "float32", (4096, 1))
plan = make_plan(copy_problem((4096, 4096), 4, x, out), H100)
print(plan.params.method, tt.validators.bank_conflict_ways(plan), {"torch", "nvfuser_direct"} & set(sys.modules))
"""
    assert run_python(code) == "tma 1 set()"
