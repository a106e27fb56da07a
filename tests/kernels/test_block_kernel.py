"""The quantizing kernel on generated shapes, strides and values, with poison around every result."""

import random

import pytest
import torch
from quantizing import BLOCKS, assert_same, awkward, reference
from support import FIRST_SEED, FP8, Guarded, assert_identical

import tma_transpose as tt
from tma_transpose.ir.recipes import Recipe
from tma_transpose.planner import make_plan
from tma_transpose.pytorch.quantize import quantize_by
from tma_transpose.pytorch.quantize_in_torch import quantize_in_torch
from tma_transpose.runtime import launch
from tma_transpose.runtime.call import Call
from tma_transpose.targets import analyze_target
from tma_transpose.validators import check_bank_conflicts


def generated(generator, device):
    pick = generator.choice
    block, dtype = pick(BLOCKS), pick([torch.bfloat16, torch.float16, torch.float32])
    is_grouped = block in ("tensor", "row", (1, 128)) and pick([False, True])
    sizes = [max(pick([1, 8, 16, 128]) * generator.randint(1, 40) % 700, 1) for _ in range(2)]
    shape = (*[pick([1, 2, 3]) for _ in range(0 if is_grouped else pick([0, 0, 1, 2]))], *sizes)
    order = pick([[*range(len(shape))]] * 2 + [generator.sample(range(len(shape)), len(shape))])
    memory = torch.empty_permuted([size + pick([0, 0, 0, 1, 8]) for size in shape], order, dtype=dtype, device=device)
    x = memory.fill_(torch.nan)[tuple(slice(-size, None) for size in shape)].copy_(awkward(shape, dtype))
    ends = sorted(pick([shape[-2], generator.randint(0, shape[-2])]) for _ in range(generator.randint(1, 9)))
    ends = [end // 128 * 128 if block == (1, 128) and end < shape[-2] else end for end in ends]
    return x, {
        "block": block,
        "dtype": pick([FP8, torch.float8_e5m2]),
        "layouts": pick(["both", "both", "plain", "plain", "transposed"]),
        "power_of_two": pick([False, True]),
        "amax_floor": pick([1e-12, 0, 1e-4]),
        "pad_to": pick([1, 1, 16, 5, 128]),
        "swizzle": block == (1, 32) and pick([False, True]),
        "offsets": torch.tensor(ends, dtype=torch.int32, device=device) if is_grouped else None,
    }


def run_amid_poison(x, options):
    """The plan, and all that it stores, padding included."""
    analysis, arguments = analyze_target(lambda x: tt.quantize(x, **options), [x])
    plan = make_plan(analysis.problem, launch.gpu_of(x.device))
    outputs = [Guarded(r.tensor.sizes, getattr(torch, r.tensor.dtype), x.device) for r in analysis.results]
    tensors = [*(arguments[operand.position] for operand in plan.problem.inputs), *(out.tensor for out in outputs)]
    launch.launcher_of(plan, x.device)([tensor.data_ptr() for tensor in tensors], arguments)
    for out in outputs:
        out.assert_surroundings_untouched()
    return plan, [out.tensor for out, result in zip(outputs, analysis.results, strict=True) if result.is_returned]


def check_generated(seed, count, device, launches):
    generator = random.Random(FIRST_SEED + seed)
    for _ in range(count):
        x, options = generated(generator, device)
        launches.clear()
        assert_same(tt.quantize(x, **options), reference(x, **options))
        assert launches.names[-1].startswith("tma_transpose_quantize")
        plan, stored = run_amid_poison(x, options)
        check_bank_conflicts(plan)
        expected = quantize_in_torch(x, plan.problem.recipe, options["amax_floor"], options["offsets"], ())
        for ours, wanted in zip(stored, expected, strict=True):
            assert_identical(*(part.float().nan_to_num(-1.25e30) for part in (ours, wanted)))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_values_in_the_emulator(seed, emulated, launches):
    check_generated(seed, 12, emulated, launches)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_values_on_the_gpu(seed, launches):
    check_generated(seed, 20, "cuda", launches)


@pytest.mark.parametrize("block", ["tensor", "row"])
@pytest.mark.parametrize("ends", [[0, 0, 7, 7, 131, 290], [128, 300]], ids=str)
def test_a_gap_of_zeros_follows_each_group(block, ends, device, launches, monkeypatch):
    x, offsets = awkward((300, 136), torch.bfloat16, device, True), torch.tensor(ends, dtype=torch.int32, device=device)
    recipe, new = Recipe(block, "float8_e4m3fn", pad_to=16, gap=16), Call.new_result
    monkeypatch.setattr(Call, "new_result", lambda *own: (y := new(*own), y.view(torch.uint8).fill_(0x7F))[0])
    found, used = quantize_by(x, recipe, 1e-12, offsets), x.where(torch.arange(300).to(device)[:, None] < ends[-1], 0)
    plain = reference(used, block, pad_to=16, offsets=offsets)
    groups = plain.data_t.tensor_split(ends[:-1], 1)
    spaced = torch.cat([part for group in groups for part in (group, torch.zeros(136, 16).to(FP8))], 1)
    assert_same(found, plain._replace(data_t=spaced))
    assert_identical(quantize_in_torch(x, recipe, 1e-12, offsets, ())[2].cpu(), spaced)
    assert len(launches) == 3


@pytest.mark.parametrize("block", ["tensor", "row"])
def test_offsets_out_of_order_or_range_touch_nothing_outside(block, device, launches):
    x, generator = torch.randn(300, 131, device=device), random.Random(FIRST_SEED)
    for _ in range(12):
        ends = generator.choices(
            [-(2**31), -1, 0, 1, 127, 128, 200, 299, 300, 301, 9999, 2**31 - 1], k=generator.randint(1, 9)
        )
        offsets = torch.tensor(ends, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
        _, stored = run_amid_poison(x, {"block": block, "offsets": offsets, "pad_to": 16})
        assert all(bool(part.float().isfinite().all()) for part in stored)
    assert len(launches) == 2 * 3 * 12  # its analysis calls `quantize` too
