"""Refitting the costs. The times here are made up from known costs, so that the fit has a right answer."""

import json
import subprocess
import sys
from operator import le

import pandas as pd
import pytest
from support import ROOT, T, meta, plan_of

from tma_transpose.heuristics.candidates import amounts_of, plans_of
from tma_transpose.heuristics.costs import FITTED, VARIABLE, price_of
from tma_transpose.perf.tables import provenance, write_results
from tma_transpose.perf.workloads import parse_workload
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.targets import analyze_target

GB200 = KNOWN_GPUS["gb200"]
TRUE = {**FITTED, "block": 900, "split_load": 4, "short_row": 0, "held_byte": 1e-5}
SHAPES = [(8191, 8193), (4097, 16384), (16384, 4099), (12345, 6001), (8192, 8192), (16384, 4096)]


def fit(*arguments):
    done = subprocess.run([sys.executable, ROOT / "perf/fit_costs.py", *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def problem_of(shape):
    return analyze_target(T, [meta(*shape)])[0].problem


def made_up_rows(place, shape):
    for plan in plans_of(problem_of(shape), GB200):
        point = {name: getattr(plan.params, name) for name in ("method", "tile_size1", "tile_size2")}
        time = (1 + place / 10) * (1 + price_of(amounts_of(plan), TRUE))
        row = provenance("NVIDIA GB200") | parse_workload(" ".join(map(str, shape)), "", "float32").columns | point
        yield row | {"point": json.dumps(point), "share_of_copy": 100 / time}
        yield row | {"point": json.dumps(point | {"resident_blocks": 1}), "share_of_copy": 100 / time**2}


@pytest.mark.long
def test_a_fit_chooses_better_on_other_shapes_and_for_that_card_alone(tmp_path, monkeypatch):
    sweep, output = tmp_path / "sweep.csv", tmp_path / "costs.json"
    write_results(pd.DataFrame(row for case in enumerate(SHAPES) for row in made_up_rows(*case)), sweep)
    status, printed = fit(sweep, "--output", output)
    assert status == 0 and "6 workloads on NVIDIA GB200" in printed
    costs = json.loads(written := output.read_text())["costs"]
    assert min(costs.values()) >= 0 and costs["small_row"] == FITTED["small_row"]  # no tensor here is small

    def true_prices(gpu):
        unseen = [(9001, 7001), (12288, 6144)]
        return [price_of(amounts_of(plan_of(T, [meta(*shape)], gpu)), TRUE) for shape in unseen]

    before, others = true_prices(GB200), true_prices(KNOWN_GPUS["h100"])
    monkeypatch.setenv(VARIABLE, str(output))
    assert all(map(le, after := true_prices(GB200), before)) and sum(after) < sum(before) - 0.1
    assert true_prices(KNOWN_GPUS["h100"]) == others
    status, printed = fit(sweep, "--output", output)
    assert status == 1 and "exists" in printed and output.read_text() == written


@pytest.mark.parametrize(("name", "cause"), [("sweep_v1.csv", "two timed tiles"), ("bench_v1.csv", "not a sweep")])
def test_a_file_with_nothing_to_fit_says_so(name, cause, tmp_path):
    status, printed = fit(ROOT / "tests/released" / name, "--output", tmp_path / "costs.json")
    assert status == 1 and cause in printed and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("block = 3", "Expecting value"),
        ("[]", "needs format_version 1"),
        ('{"format_version": 1, "gpu": "H100", "costs": {"blocks": 1}}', "'blocks' is not among"),
        ('{"format_version": 1, "gpu": "H100", "costs": {"block": NaN}}', "block is nan"),
    ],
)
def test_a_bad_file_of_costs_names_the_cause(text, cause, tmp_path, monkeypatch):
    if text:
        (tmp_path / "costs.json").write_text(text)
    monkeypatch.setenv(VARIABLE, str(tmp_path / "costs.json"))
    with pytest.raises(ValueError, match=f"{VARIABLE} names .*{cause}"):
        plan_of(T, [meta(*SHAPES[0])])
