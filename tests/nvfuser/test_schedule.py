"""Values of `schedule`, against eager PyTorch and against nvFuser's own launcher."""

import pytest
import torch
from definitions import P, define, dense, nv_dtype, ops
from support import FP8, ONE_OF_EACH_SIZE, SETTINGS, assert_identical, random_bits

import tma_transpose as tt
from tma_transpose.ir.problem import Problem
from tma_transpose.nvfuser.native import ir, nv, working_on
from tma_transpose.nvfuser.schedule import schedule_fusion

DTYPES = [*ONE_OF_EACH_SIZE, torch.bool, torch.float8_e5m2, torch.float16, torch.int32, torch.int64, torch.complex64]
# Partial tiles on both sides, a tensor smaller than one tile, and batches on either side of the tile's axes.
PERMUTATIONS = [
    ((400, 208), (1, 0)),
    ((16, 16), (1, 0)),
    ((3, 144, 80), (0, 2, 1)),
    ((48, 5, 176), (2, 1, 0)),
    ((2, 48, 3, 32), (2, 3, 0, 1)),
    ((2, 3, 16, 2, 48), (4, 1, 3, 0, 2)),
]
# Relative and absolute, against float64. docs/interface.md states them.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def run(body, inputs, launches, **params):
    before = len(launches)
    outputs = tt.schedule(define(body, *inputs), inputs, tt.TransposeParams(**params))(*inputs)
    assert len(launches) == before + 1 and params.items() <= launches[-1].params.given().items()
    return outputs


def check_copy(shape, dims, dtype, device, launches, **params):
    x = random_bits(shape, dtype, device)
    (found,) = run(lambda x: P(x, dims), [x], launches, **params)
    assert_identical(found, x.permute(dims).contiguous())


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copies_are_bit_exact(dtype, setting, launches):
    for shape, dims in [*PERMUTATIONS, ((4112, 2064), (1, 0))]:
        check_copy(shape, dims, dtype, "cuda", launches, **SETTINGS[setting])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("place", range(4))
def test_copies_are_bit_exact_in_the_emulator(place, setting, emulated, launches):
    shape, dims = PERMUTATIONS[(place + list(SETTINGS).index(setting) * 2) % len(PERMUTATIONS)]
    check_copy(shape, dims, ONE_OF_EACH_SIZE[place], emulated, launches, **SETTINGS[setting])


@pytest.mark.parametrize(
    "params",
    [
        {"tile_size2": 128},
        {"tile_size2": 128, "is_output_smem_transpose": True},
        {"tile_size2": 16},
        {"tile_size2": 32, "is_output_smem_transpose": True},
        {"interleave_rows": False},
        {"tile_order": "input", "store_cache_policy": "evict_first", "use_tma_store": True},
        {"cache_policy": "evict_last", "resident_blocks": 2},
        {"method": "registers"},
        {"method": "runs", "use_tma_load": True, "cache_policy": "evict_last"},
        {"method": "runs", "use_tma_load": False},
    ],
    ids=str,
)
def test_parameters_change_no_value(params, device, launches):
    check_copy((2, 200, 264), (0, 2, 1), torch.bfloat16, device, launches, **params)


@pytest.mark.parametrize("params", [*SETTINGS.values(), {"method": "registers"}, {"method": "runs"}], ids=str)
def test_wide_indices_change_no_value(params, device, launches, monkeypatch):
    monkeypatch.setattr(Problem, "needs_wide_indices", True)
    check_copy((2, 72, 136), (0, 2, 1), torch.bfloat16, device, launches, **params)
    assert launches[0].kernel.wide_indices


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_arithmetic_is_within_its_tolerance(dtype, setting, device, launches):
    def body(x, z, bias, factor):
        gated = ops.mul(ops.mul(x, ops.mul(z, ops.sigmoid(z))), factor)
        return [P(ops.cast(value, nv_dtype(dtype))) for value in (ops.add(gated, bias), ops.tanh(gated))]

    x, z, bias = (torch.randn(shape, dtype=dtype, device=device) for shape in ((136, 200), (136, 200), (1, 200)))
    found = run(body, [x, z, bias, 0.7], launches, **SETTINGS[setting])
    gated = x.double() * torch.nn.functional.silu(z.double()) * 0.7
    for result, wanted in zip(found, (gated + bias, gated.tanh()), strict=True):
        assert result.dtype == dtype and result.is_contiguous()
        torch.testing.assert_close(result.double(), wanted.T, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["sigmoid", "erf", "exp", "rsqrt", "sin", "round", "isnan", "signbit"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_arithmetic_has_the_bits_of_stock_nvfuser(op, dtype, launches):
    def body(x, y):
        value = getattr(ops, op)(ops.abs(ops.clamp(ops.add(ops.mul(x, y), 0.1), -1.3, 2.7)))
        return P(ops.cast(value, nv_dtype(dtype)))

    inputs = [torch.randn(520, 264, dtype=dtype, device="cuda") for _ in range(2)]
    assert_identical(*run(body, inputs, launches), *define(body, *inputs).execute(inputs))


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_casts_to_fp8_saturate_and_keep_nan(dtype, device, launches):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.bfloat16).view(256, 256)
    (found,) = run(lambda x: P(ops.cast(ops.cast(x, nv_dtype(torch.float32)), nv_dtype(dtype))), [x], launches)
    wanted = x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).T
    torch.testing.assert_close(found.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def test_clamp_keeps_nan(device, launches):
    x = torch.tensor([float("nan"), -float("inf"), float("inf"), 0.1, 3.0, -0.3, -5.0, 0.5], device=device).repeat(
        32, 4
    )
    (found,) = run(lambda x: P(ops.clamp(x, -0.3, 0.7)), [x], launches)
    torch.testing.assert_close(found, x.clamp(-0.3, 0.7).T, rtol=0, atol=0, equal_nan=True)


def test_mixed_dtypes_and_scalars(device, launches):
    def body(mask, a, b, count, on):
        chosen = ops.where(ops.logical_and(mask, on), a, ops.add(b, count))
        return [P(ops.cast(chosen, nv_dtype(torch.float64))), P(ops.gt(a, b))]

    mask, a = torch.rand(80, 112, device=device) > 0.5, torch.randn(80, 112, device=device).half()
    b = torch.randint(-3, 3, (112, 80), device=device, dtype=torch.int32).T
    chosen, greater = run(body, [mask, a, b, 2, True], launches)
    assert_identical(chosen, torch.where(mask, a, b + 2).double().T.contiguous())
    assert_identical(greater, (a > b).T.contiguous())


def test_sub_tiles_in_different_orders_do_not_share_registers(device, launches):
    def body(x, y):
        return [P(total := ops.add(x, y)), dense(ops.neg(total))]

    x, y = torch.randn(2, 64, 96, dtype=torch.float64, device=device)
    crossed, straight = run(body, [x, y], launches, method="registers")
    assert_identical(crossed, (x + y).T.contiguous())
    assert_identical(straight, -(x + y))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["FTF", "TFT"])
def test_nvfusers_own_launcher_agrees(setting, launches):
    """The same scheduled fusion, with none of our edits, tensor maps or launch code.

    With TMA both ways, the unedited kernel races on a shared buffer: see `edits.planned_arena`.
    """
    x = torch.randn(416, 288, device="cuda")
    (ours,) = run(lambda x: P(ops.exp(x)), [x], launches, **SETTINGS[setting], interleave_rows=False, tile_size2=32)
    plan = launches[0]
    fusion = schedule_fusion(plan.kernel).fusion
    load, store = (operand.strides for operand in plan.problem.operands)
    arguments = [x.as_strided(plan.problem.sizes, load)]
    with working_on(fusion):
        for tensor in (*fusion.inputs(), *fusion.outputs()):
            ir.set_contiguity(tensor, [True, True])
        executor = nv.KernelExecutor()
        executor.compile(fusion, arguments)
        (theirs,) = executor.run(arguments)
    assert_identical(theirs, ours.as_strided(plan.problem.sizes, store))


@pytest.mark.gpu
def test_tune_times_the_flags_own_kernels(launches):
    x = torch.randn(2048, 2048, device="cuda")
    params = tt.tune(fd := define(P, x), [x])
    assert "tma_transpose_nvfuser" in launches.names and "tma_transpose_tiles" not in launches.names
    assert torch.equal(*tt.schedule(fd, [x], params)(x), x.T) and launches[-1].params == params
