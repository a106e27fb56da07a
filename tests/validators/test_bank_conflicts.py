"""The bank-conflict validator. test_profilers.py holds it against the hardware's counters."""

import numpy as np
import pytest
import torch
from support import CONFLICTED, ONE_OF_EACH_SIZE, SETTINGS, T, meta, plan_of

import tma_transpose as tt
from tma_transpose import validators
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import Workload
from tma_transpose.planning.plan import SharedAccess
from tma_transpose.validators.bank_conflicts import phase_ways

LANES = np.arange(32)


def copy_plan(dtype, **params):
    x = meta(4096, 4096, dtype=dtype)
    return plan_of(T, [x], **params)


@pytest.mark.parametrize(
    ("width", "addresses", "ways"),
    [
        (4, LANES * 4, [1]),
        (4, LANES * 8, [2]),
        (4, LANES * 128, [32]),
        (4, LANES * 0, [1]),  # one word is broadcast
        (1, LANES, [1]),  # bytes of one word too
        (4, np.where(LANES < 3, LANES * 128, -1), [3]),
        (8, LANES * 8, [1, 1]),
        (8, LANES % 16 * 8 + LANES // 16 * 1024, [1, 1]),  # the half warps never meet
        (16, LANES * 16, [1] * 4),
        (16, LANES * 128, [8] * 4),
        (16, LANES // 2 * 16 % 128, [1, 1]),  # neighbours that read the same vector halve the phases
    ],
)
def test_ways_follow_the_hardwares_phases(width, addresses, ways):
    assert phase_ways(SharedAccess("tile", False, width, addresses[None])).tolist() == [ways]


@pytest.mark.parametrize("setting", [None, *SETTINGS])
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_default_plans_are_free_of_conflicts(dtype, setting):
    assert validators.bank_conflict_ways(copy_plan(dtype, **SETTINGS.get(setting, {}))) == 1


@pytest.mark.parametrize("shape", [(2048, 4096), (2048, 4000), (4, 4, 4, 512, 384)], ids=str)
@pytest.mark.parametrize("op", ["add_relu", "add_other_layout", "cast_both"])
def test_fusions_are_free_of_conflicts_at_any_pitch_and_rank(op, shape):
    dims = (1, 0) if len(shape) == 2 else (2, 1, 0, 4, 3)
    inputs = Workload("", "", op, torch.bfloat16, shape, dims).inputs("meta")
    plan = plan_of(OPERATIONS[op].function(dims), inputs)
    assert plan.params.method == "tma" and validators.bank_conflict_ways(plan) == 1


def test_the_parameters_show_where_rows_cannot_be_interleaved():
    plan = plan_of(lambda x: x.permute(2, 1, 0, 4, 3).contiguous(), [meta(4, 4, 4, 128, 256, dtype=torch.bfloat16)])
    assert plan.params.interleave_rows is False and validators.bank_conflict_ways(plan) > 1


@pytest.mark.parametrize(("dtype", "params", "ways"), CONFLICTED)
def test_conflicts_are_rejected_and_drawn(dtype, params, ways):
    plan = copy_plan(dtype, **params)
    with pytest.raises(tt.ValidationError, match=f"conflict {ways} ways"):
        validators.check_bank_conflicts(plan)
    assert f"pass {ways}" in validators.bank_map(plan) and f"pass {ways + 1}" not in validators.bank_map(plan)
