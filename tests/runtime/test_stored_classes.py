"""A later process finds the classes of a changing length on disk."""

import json

import pytest
import torch
from quantizing import assert_same, reference
from support import FP8, T, assert_identical, plan_of, run_python

import tma_transpose as tt
from tma_transpose.heuristics.costs import write_costs
from tma_transpose.planner import make_plan
from tma_transpose.pytorch import cast, permute, portable, quantize
from tma_transpose.runtime import call, launch
from tma_transpose.runtime.shape_classes import ShapeClasses

LENGTHS = [129, 264, 140, 260, 258, 144, 520]  # each in a class of its own


@pytest.fixture
def restart(device, launches, monkeypatch, tmp_path):
    """Forgets all that is in memory, and gives the list of the problems that are planned from then on."""
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path))

    def anew():
        planned = []
        monkeypatch.setattr(portable, "CLASSES", ShapeClasses(is_stored=True))
        monkeypatch.setattr(call, "make_plan", lambda *given: planned.append(given[0]) or make_plan(*given))
        for module in (permute, cast, quantize):
            module._planned.cache_clear()
        return planned

    return anew


def check_lengths(lengths, device):
    for length in lengths:
        x = torch.randn(length, 136, device=device).bfloat16()
        assert_identical(tt.transpose(x), T(x))
        assert_identical(tt.cast_transpose(x, FP8, 2.0)[1], T((x.float() * 2).to(FP8)))
        assert_same(tt.quantize(x, (1, 128)), reference(x, (1, 128)))


def test_only_the_first_two_lengths_are_planned_again_and_the_rest_are_right(restart, device, launches):
    planned = restart()
    check_lengths(LENGTHS, device)
    assert len(planned) == 3 * len(LENGTHS)
    planned = restart()
    check_lengths([129, 264, 148, 276, 262, 176, 536], device)
    assert len(planned) == 3 * 2 and len(launches) == 2 * 3 * len(LENGTHS)


def test_a_fixed_shape_gets_its_own_plan_whatever_is_stored(restart, device, launches):
    restart()
    check_lengths(LENGTHS, device)
    planned, x = restart(), torch.randn(LENGTHS[-1], 136, device=device).bfloat16()
    tt.transpose(x)
    assert len(planned) == 1 and launches[-1].params == plan_of(T, [x], launches[-1].gpu).params


@pytest.mark.parametrize("change", ["cut short", "a changed byte", "swapped", "other costs"])
def test_a_damaged_or_stale_entry_costs_only_time(change, restart, device, tmp_path, monkeypatch):
    restart()
    check_lengths(LENGTHS[:4], device)
    entries = {path: path.read_bytes() for path in (tmp_path / "classes").iterdir()}
    for (path, own), other in zip(entries.items(), [*entries.values()][::-1], strict=True):
        changed = own[:200] + bytes([own[200] ^ 1]) + own[201:]
        path.write_bytes({"cut short": own[:-9], "a changed byte": changed, "swapped": other}.get(change, own))
    if change == "other costs":
        write_costs(tmp_path / "costs.json", launch.gpu_of(torch.empty(0, device=device).device).name, {"block": 1.0})
        monkeypatch.setenv("TMA_TRANSPOSE_COSTS", str(tmp_path / "costs.json"))
    planned = restart()
    check_lengths(LENGTHS[:4], device)
    assert len(entries) == 6 and len(planned) == 12


def test_another_process_reads_them_and_the_benchmark_times_that(tmp_path):
    code = """
import json, sys; sys.path.insert(0, "tests")
from emulator import Unlaunched
from tma_transpose.perf.host_times import first_meetings
from tma_transpose.planning.gpu import H100
from tma_transpose.runtime import call, launch
planned, real = [], call.make_plan
call.make_plan = lambda *given: planned.append(1) or real(*given)
launch.gpu_of, launch.Launcher, Unlaunched.launch = lambda device: H100, Unlaunched, lambda *_: None
print(json.dumps([list(first_meetings("cpu", 8)), len(planned)]))
"""
    (names, first), (_, second) = (json.loads(run_python(code, TMA_TRANSPOSE_CACHE=str(tmp_path))) for _ in range(2))
    assert names == ["transpose", "a head split", "cast_transpose", "quantize"] and first >= 4 * 5 and second == 4 * 3
