"""Our kernels under Nsight Compute and compute-sanitizer."""

import io
import os
import subprocess
import sys
from math import prod

import pandas as pd
import pytest
import torch
from profiled import BANK_REPEATS, bank_calls, family_calls
from support import ROOT, plan_of

from tma_transpose.planning.gpu import H100
from tma_transpose.runtime.launch import gpu_of
from tma_transpose.validators.bank_conflicts import access_costs

WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{}.sum"
RENDERERS = pytest.mark.parametrize("renderer", ["ours", pytest.param("flag", marks=pytest.mark.nvfuser)])


def plans(calls, gpu=H100):
    return [plan_of(body, inputs, gpu, **params) for body, inputs, params in calls("meta")]


def watch(tool, program, renderer, **variables):
    environment = os.environ | variables
    command = [*tool, sys.executable, ROOT / "tests/profiled.py", program, renderer]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.long
def test_the_watched_programs_cover_every_family():
    assert len(plans(bank_calls)) >= 12
    found = plans(family_calls)
    assert {plan.params.method for plan in found} == {"tma", "registers", "runs", "blocks"}
    runs = [plan.kernel for plan in found if plan.params.method == "runs"]
    fills = [kernel.fill for kernel in runs if kernel.fill]
    moves = [move for fill in fills for _, move in fill.moves]
    assert any(fill.lead for fill in fills) and any(fill.steady for fill in fills)
    assert any(len(k.fill.folded) > 1 and k.halo[k.fill.folded[-1]] for k in runs if k.fill)
    assert any(move.is_amax for move in moves) and any(move.spacing > 1 for move in moves)
    assert {move.window.is_searched for move in moves if move.window and move.window.members} == {False, True}
    assert {store.spacing for kernel in runs for store in kernel.stores} == {1, 2, 4}
    assert {kernel.bulk for kernel in runs} == {False, True}
    assert {bool(s.halo) for kernel in runs for s in kernel.stores if s.shift_step < s.vector} == {False, True}
    assert {len(store.order) for kernel in runs for store in kernel.stores} >= {1, 2, 4} and {
        kernel.loads[0].itemsize for kernel in runs
    } >= {1, 2, 8, 16}


@pytest.mark.gpu
@pytest.mark.profiler
@RENDERERS
def test_wavefronts_match_nsight_computes_counters(renderer):
    metrics = [WAVEFRONTS.format(op) for op in ("ld", "st")]
    tool = ["ncu", "--clock-control=none", "--csv", "--page=raw", "--print-units=base", "-k", "regex:^tma_transpose"]
    printed = watch([*tool, "--metrics", ",".join(metrics)], "banks", renderer)
    table = pd.read_csv(io.StringIO(printed[printed.index('"ID"') :]), thousands=",", skiprows=[1])
    predicted = [
        [sum(c.wavefronts for c in access_costs(p.kernel) if c.is_write == w) * prod(p.grid) for w in (False, True)]
        for p in plans(bank_calls, gpu_of(torch.device("cuda", 0)))  # each card has its own choices
    ]
    # Other processes on the GPU add to a count, so the least is taken. One way more or less is 12% at the least.
    counted = table[metrics].tail(len(predicted) * BANK_REPEATS).to_numpy().reshape(-1, BANK_REPEATS, 2).min(1).tolist()
    assert counted == [pytest.approx(ours, rel=0.05, abs=256) for ours in predicted]


@pytest.mark.gpu
@pytest.mark.profiler
@pytest.mark.parametrize("check", ["memcheck", "racecheck", "synccheck"])
@RENDERERS
def test_compute_sanitizer_finds_nothing(check, renderer):
    tool = ["compute-sanitizer", "--tool", check, "--error-exitcode=9", "--kernel-name", "kns=tma_transpose"]
    printed = watch(tool, "families", renderer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")  # so each tensor has its own bounds
    assert f"launched {len(plans(family_calls))} kernels" in printed
    assert "SUMMARY: 0 " in printed
