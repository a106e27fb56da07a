"""`tma-transpose demo`, `explain` and `bench`."""

import json

import pytest
import torch
from support import HAS_NVFUSER, command

from tma_transpose.perf.bench import shares
from tma_transpose.perf.candidates import CANDIDATES, NEED_NVFUSER
from tma_transpose.perf.checking import WrongResult, check_outputs
from tma_transpose.perf.tables import own_version, read_results
from tma_transpose.perf.workloads import parse_workload, random_workloads


def test_demo_prints_the_plan_and_says_whether_it_ran():
    printed = command("demo")
    assert "is_output_smem_transpose=True" in printed and "TMA store" in printed
    assert ("GB/s" if torch.cuda.is_available() else "It was not run: there is no GPU") in printed
    assert ("tma_transpose_nvfuser" in printed, "Left out: nvFuser" in printed) == (HAS_NVFUSER, not HAS_NVFUSER)


@pytest.mark.parametrize(
    ("flag", "load"), [("", "loadBox"), pytest.param("--flag", "TileG2S", marks=pytest.mark.nvfuser)]
)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 1), (2, 2)])
def test_explain_as_json(inputs, outputs, flag, load):
    line = f"explain --shape 4096,4096 --dims 1,0 --inputs {inputs} --outputs {outputs} --json {flag}"
    found = json.loads(command(line, stream="stdout"))
    assert found["params"]["is_output_smem_transpose"] == (inputs > outputs)
    assert found["bank_conflict_ways"] == 1 and found["shared_memory_bytes"] > 0
    assert load in found["source"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float8_e4m3fn", "complex64"])
def test_explain_sums_any_dtype(dtype):
    assert "tma_transpose_tiles" in command(f"explain --shape 512,512 --dtype {dtype} --inputs 2 --outputs 2")


def test_the_version():
    assert f"tma-transpose {own_version()}, with torch {torch.__version__}" in command("--version")


@pytest.mark.parametrize(("short", "full"), [("bf16", "bfloat16"), ("F32", "float32"), ("fp8", "float8_e4m3fn")])
def test_a_dtype_by_its_short_name(short, full):
    assert parse_workload("8 16", "", short) == parse_workload("8 16", "", full)


def test_explain_as_text():
    printed = command("explain --shape 4096,4096 --dtype uint8 --gpu gb200 --source --banks")
    assert all(part in printed for part in ("sm_100a", "occupancy", "shared memory", "pass 1", "__global__"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain --shape 4096,x", "must be integers"),
        ("explain --shape 64,64 --dims 0,0", "each of the 2 axes"),
        ("explain --shape 64,64 --dtype float7", "not one of torch's"),
        ("explain --shape 64,64 --gpu a100", "choose from h100, h200, gb200"),
        ("bench --only nothing", "--only nothing is not among"),
        ("bench --peer nobody", "--peer nobody is not among"),
        ("bench --dtype float32", "describe a --shape"),
        ("bench --seed 0", "--random, which is not given"),
        ("bench --segment-set --only aligned", "--segment-set makes its own workloads"),
        ("bench --fused", "--random, which is not given"),
        ("bench --workloads missing.csv", "missing.csv"),
        ("sweep --param tile=4", "with a name among"),
        ("sweep --param tile_order=sideways", "give output or input"),
    ],
)
def test_a_mistake_gets_its_message(line, message):
    assert message in command(line, exit_code=1)


def test_bench_overwrites_nothing(tmp_path):
    (path := tmp_path / "kept.csv").write_text("mine")
    assert "exists already" in command(f"bench --output {path}", exit_code=1) and path.read_text() == "mine"


@pytest.mark.parametrize("wrong", [lambda x: x.T, lambda x: x.T.contiguous() + 1], ids=["a view", "other values"])
def test_a_wrong_candidate_is_caught_before_it_is_timed(wrong):
    workload = parse_workload("8 16", "1 0", "float32")
    (x,) = workload.inputs("cpu")
    with pytest.raises(WrongResult):
        check_outputs("candidate", workload, [x], [wrong(x)])


@pytest.mark.gpu
def test_bench_stores_every_candidate(tmp_path):
    (own := tmp_path / "own.csv").write_text(
        "op,dtype,shape,dims\ncopy,float16,2048 1024,1 0\nbias,float32,999 512,1 0"
    )
    assert "geometric mean" in command(f"bench --workloads {own} --output {tmp_path / 'results.csv'}")
    left_out = {"fuse", "torchao", *(() if HAS_NVFUSER else NEED_NVFUSER)}
    assert set(shares(read_results(tmp_path / "results.csv"))) == {"group", "name", *CANDIDATES} - left_out
    assert (tmp_path / "results.png").exists()


@pytest.mark.gpu
def test_bench_draws_the_seeds_fused_workloads(tmp_path):
    assert "median" in command(f"bench --random 2 --seed 2 --fused --peer eager --output {tmp_path / 'results.csv'}")
    assert set(read_results(tmp_path / "results.csv")["name"]) == {w.name for w in random_workloads(2, 2, fused=True)}
