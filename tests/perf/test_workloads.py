"""The workloads, and files of them as spreadsheets save them."""

from dataclasses import replace
from math import prod

import pandas as pd
import pytest
from support import assert_identical, plan_of

import tma_transpose as tt
from tma_transpose.perf import host_times
from tma_transpose.perf.bench import spread
from tma_transpose.perf.checking import check_outputs
from tma_transpose.perf.workloads import (
    RANDOM_OPS,
    SHIPPED,
    drawn_workloads,
    parse_workload,
    random_workloads,
    read_workloads,
)

CLEAN = "name,dtype,shape,dims\nmine,float16,64 32,1 0\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n") + ",,,,,\n\n",
        ' Dims ,Name,DTYPE,shape,notes\n"1,0", mine ,float16,"64, 32",a remark',
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("64 32", "64,32"),
        '"name"; "dtype"; "shape"; "dims"\n"mine"; "float16"; "64,32"; "1,0"',
        "Shapes, for our model;;;\n;;;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("float16", "FP16"),
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert read_workloads(tmp_path / "saved.csv") == read_workloads(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as 'CSV UTF-8'"),
        (CLEAN.replace("dims", "order").encode(), "has no column dims. Line 1 names"),
        (f"Title\n\n{CLEAN}other,float16,64 32,0 0".encode(), "line 5: dims '0 0'"),
        (CLEAN.replace("64 32", "64,32").encode(), "line 2 has 5 cells for 4 columns"),
        (CLEAN.replace("float16", "half precision").encode(), "line 2: dtype 'half precision'"),
        (CLEAN.splitlines()[0].encode(), "no workloads"),
        (CLEAN.replace("64 32", "99999999999 99999999999").encode(), "line 2: .* elements, and the limit"),
        (b"", "no line that names the columns dtype, shape, dims"),
    ],
)
def test_otherwise_the_message_names_the_cause(content, message, tmp_path):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_workloads(tmp_path / "bad.csv")


def test_the_shipped_and_the_random_workloads():
    assert {workload.group for workload in read_workloads(SHIPPED)} == {
        "aligned",
        "fused",
        "ragged",
        "narrow",
        "quantize",
        "jobs",
        "casts",
        "corners",
        "forms",
        "windows",
    }
    assert list(random_workloads(50)) == (some := list(random_workloads(50)))
    assert all(1e6 <= 2 * prod(w.shape) * w.dtype.itemsize <= 1e9 for w in some)


@pytest.mark.long
def test_random_fused_workloads_are_each_one_kernel():
    some = list(random_workloads(40, seed=3, fused=True))
    assert {workload.op for workload in some} == set(RANDOM_OPS) and some != list(random_workloads(40, fused=True))
    for workload in some:
        problem = plan_of(workload.operation.function(workload.dims), workload.inputs("meta")).problem
        assert len(problem.outputs) == (2 if workload.op in ("two_outputs", "cast_both") else 1)


def test_drawn_jobs_follow_their_seed_and_can_be_saved_and_read_again(tmp_path):
    some = list(drawn_workloads(60, seed=5))
    assert some == list(drawn_workloads(60, seed=5)) != list(drawn_workloads(60, seed=6))
    assert {workload.dtype.itemsize for workload in some} == {1, 2, 4}
    assert all(20e6 <= prod(w.shape) * w.dtype.itemsize <= 130e6 for w in some)
    pd.DataFrame([workload.columns for workload in some]).to_csv(tmp_path / "drawn.csv", index=False)
    assert read_workloads(tmp_path / "drawn.csv") == some


def test_the_better_mode_of_torch_compile_is_found_for_each_workload():
    speeds = [
        {"tma_transpose": 80, "compile": 40, "max_autotune": 20},
        {"tma_transpose": 50, "compile": 10, "max_autotune": 100},
    ]
    pairs = zip(random_workloads(2), speeds, strict=True)
    rows = [w.columns | {"candidate": name, "share_of_copy": n} for w, found in pairs for name, n in found.items()]
    row = spread(pd.DataFrame(rows)).set_index("against").loc["the better torch.compile"]
    assert row[["least", "most", "geometric mean"]].tolist() == pytest.approx([50, 200, 100])


def test_the_spread_is_of_each_workloads_own_ratio():
    speeds = [{"tma_transpose": 90, "eager": 30}, {"tma_transpose": 50, "eager": 100}, {"tma_transpose": 80}]
    pairs = zip(random_workloads(3), speeds, strict=True)
    rows = [w.columns | {"candidate": name, "share_of_copy": n} for w, found in pairs for name, n in found.items()]
    table = spread(pd.DataFrame(rows))[["against", "least", "median", "most"]]
    assert table.to_numpy().tolist() == [["a copy", 50, 80, 90], ["eager", 50, 175, 300]]
    assert spread(pd.DataFrame(rows), "eager")[["against", "most"]].to_numpy().tolist() == [
        ["a copy", 100],
        ["tma_transpose", 200],
    ]


# A small shape for each job, where the shipped one cannot simply be cut down.
SMALL = {"pixel_shuffle": (2, 8, 9, 16), "patchify": (2, 3, 32, 48), "qkv_split": (2, 9, 3, 4, 16), "swiglu": (40, 96)}


@pytest.mark.long
@pytest.mark.parametrize("job", [w for w in read_workloads() if w.group in ("jobs", "corners")], ids=lambda w: w.name)
def test_a_job_is_one_kernel_and_right(job, device, launches):
    function = job.operation.function(job.dims)
    method = tt.explain(function, job.inputs("meta")).params.method
    if device != "cuda":
        cut = [size if size < 20 else 16 + size % 8 for size in job.shape[:12]]
        job = replace(job, shape=SMALL.get(job.op, tuple(cut)), dims=tuple(dim for dim in job.dims if dim < 12))
    inputs = job.inputs(device)
    fused = tt.fuse(job.operation.function(job.dims), tt.TransposeParams(method=method), strict=True)
    check_outputs("fuse", job, inputs, fused(*inputs))
    assert len(launches) == 1


def test_a_job_refuses_a_shape_that_it_cannot_take():
    with pytest.raises(ValueError, match="op 'patchify' does not take float32 of shape '64 64'"):
        parse_workload("64 64", "", "float32", "patchify")


def test_each_call_whose_host_time_is_measured_does_eagers_job_on_our_kernel(device, launches):
    jobs = host_times.repeated_calls(device) | host_times.calls_with_new_lengths(device, range(128, 385, 128))
    for name, (ours, eager) in [*jobs.items()] * 3:
        launches.clear()
        found, expected = (result if isinstance(result, tuple | list) else [result] for result in (ours(), eager()))
        assert len(launches) == 1 and len(found) == len(expected), name
        assert_identical(found[0].detach(), expected[0].detach())
