"""What was released keeps working: the manual's names, arguments and flags, the ops' schemas, and stored files."""

import importlib
import inspect
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest
import torch
import typer
from support import FP8, ROOT, command, meta

import tma_transpose as tt
from tma_transpose.command import app

HERE = Path(__file__).parent
# Module -> name -> the parameters as they were released. A later release may only append optional ones.
CALLS = {
    "tma_transpose": {
        "permute": "x, dims, *, out=None, pad=False",
        "transpose": "x, dim0=-2, dim1=-1, *, out=None, pad=False",
        "contiguous": "x, memory_format=torch.contiguous_format",
        "cast_transpose": "x, dtype, scale=None, *, amax=None, out=None, pad=False",
        "quantize": "x, block, dtype=torch.float8_e4m3fn, *, layouts='both', power_of_two=False, amax_floor=1e-12, "
        "pad_to=1, swizzle=False, offsets=None",
        "compile_ahead": "fn, inputs, lengths, dim=0",
        "fuse": "fn=None, params=None, strict=False",
        "schedule": "fd, inputs, params=None",
        "explain": "fd_or_fn, inputs, params=None, gpu=None",
        "tune": "fd_or_fn, inputs",
        "axis_graph": "fusion, inputs=()",
        **dict.fromkeys(("install", "uninstall", "enabled"), ""),
    },
    "tma_transpose.heuristics": {"choose_params": "problem, gpu, given=None", "is_output_smem_transpose": "problem"},
    "tma_transpose.validators": {
        **dict.fromkeys(("validate", "bank_conflict_ways", "bank_map"), "plan"),
        "check_bank_conflicts": "plan, max_ways=1",
        "check_broadcast_interference": "graph",
        "check_shared_memory": "buffers, gpu=H100, static_bytes=0",
        "check_tensor_map": "tensor_map, gpu=H100",
        "check_tma_alignment": "tensor, *, store=False, gpu=H100",
        "tma_aligned_size": "n, itemsize",
    },
}
PARAMETERS = (
    "method is_output_smem_transpose use_tma_load use_tma_store tile_size1 tile_size2 chunks_per_thread "
    "elements_per_chunk sub_tile_width lanes_along_free_side interleave_rows whole_sectors tile_order cache_policy "
    "store_cache_policy resident_blocks"
)
EXPLAINED = (
    "reason params bank_conflict_ways shared_memory_bytes shared_memory_waste_bytes waste_costs_a_block registers "
    "resident_blocks occupancy source"
)
WORKLOAD_FLAGS = "--shape --dims --dtype --op --workloads --only --output"
FLAGS = {
    "demo": "",
    "explain": "--shape --dims --dtype --inputs --outputs --gpu --source --banks --json --flag",
    "bench": f"{WORKLOAD_FLAGS} --random --peer --overheads --no-overheads --seed --fused --segment-set",
    "sweep": f"{WORKLOAD_FLAGS} --param --gpu --consumer --no-consumer --flag",
}
SCHEMAS = [
    "tma_transpose::permute(Tensor x, SymInt[] dims, bool pad) -> Tensor",
    "tma_transpose::permute_out(Tensor x, SymInt[] dims, Tensor(a2!) out) -> ()",
    "tma_transpose::cast_transpose(Tensor x, ScalarType dtype, Tensor? scale, float number) -> (Tensor, Tensor)",
]
SWEEP = "--shape 1024,1024 --op add_relu --param tile_size1=20,64 --gpu h100"  # what wrote sweep_v1.csv


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in CALLS.items() for name in names])
def test_a_call_takes_its_released_arguments(module, name):
    from tma_transpose.planning.gpu import H100

    released = eval(f"lambda {CALLS[module][name]}: None", {"torch": torch, "H100": H100})
    then = list(inspect.signature(released).parameters.values())
    now = list(inspect.signature(getattr(importlib.import_module(module), name)).parameters.values())
    assert [(p.name, p.kind, p.default) for p in now[: len(then)]] == [(p.name, p.kind, p.default) for p in then]
    assert all(added.default is not added.empty for added in now[len(then) :])


def test_the_errors_keep_their_bases():
    for error in (tt.InvalidParams, tt.ValidationError):
        assert issubclass(error, tt.Unsupported) and issubclass(error, ValueError)
    assert issubclass(tt.SetupError, RuntimeError)


def test_parameters_and_explanations_keep_their_fields():
    assert set(PARAMETERS.split()) <= {field.name for field in fields(tt.TransposeParams)}
    found = tt.explain(lambda x: x.T.contiguous(), [meta(512, 512)], tt.TransposeParams(tile_size1=64), gpu="h200")
    assert {*EXPLAINED.split(), "gpu", "grid", "notes", "threads", "moves"} <= json.loads(found.to_json()).keys()
    assert found.plan.params == found.params and "pass 1" in found.bank_map() and "__global__" in found.source


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_takes_its_released_flags(name):
    options = typer.main.get_command(app).commands[name].params
    assert set(FLAGS[name].split()) <= {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def test_the_benchmark_keeps_its_peers_and_operations():
    from tma_transpose.perf.candidates import CANDIDATES, OURS
    from tma_transpose.perf.operations import OPERATIONS

    peers = {"fuse", "upstream", "eager", "nvfuser", "compile", "max_autotune", "triton"}
    assert OURS == "tma_transpose" and {OURS, *peers} <= CANDIDATES.keys()
    operations = "copy add_relu silu_gate add_other_layout bias gelu_position two_outputs cast_both"
    assert set(operations.split()) <= OPERATIONS.keys()


@pytest.mark.long
@pytest.mark.parametrize(("script", "flag"), [("parameter_sweep.py", "--consumer"), ("benchmark.py", "--overheads")])
def test_the_scripts_run(script, flag, tmp_path):
    assert flag.encode() in subprocess.check_output([sys.executable, ROOT / "perf" / script, "--help"], cwd=tmp_path)


def test_the_ops_keep_their_schemas():
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(tt.transpose(x), x.T) and torch.equal(tt.cast_transpose(x, FP8)[1].float(), x.T)
    ops = torch.ops.tma_transpose
    assert [str(op.default._schema) for op in (ops.permute, ops.permute_out, ops.cast_transpose)] == SCHEMAS


def test_a_pickled_function_loads():
    fused = pickle.loads((HERE / "fused_neg.pickle").read_bytes())
    assert fused.params == tt.TransposeParams(tile_size1=64) and fused(torch.ones(2)).tolist() == [-1, -1]


def test_costs_of_format_1_open_whole(monkeypatch):
    from tma_transpose.heuristics.costs import costs_of
    from tma_transpose.planning.gpu import KNOWN_GPUS

    monkeypatch.setenv("TMA_TRANSPOSE_COSTS", str(HERE / "costs_v1.json"))
    stored = json.loads((HERE / "costs_v1.json").read_text())["costs"]
    assert len(stored) == 43 and stored.items() <= costs_of(KNOWN_GPUS["h200"]).items()


@pytest.mark.parametrize("name", ["sweep_v1.csv", "sweep_v1_of_0.2.0.csv"])
def test_a_sweep_of_format_1_opens_whole(name, tmp_path):
    from tma_transpose.perf.plots import plot_sweep
    from tma_transpose.perf.tables import read_results, write_results

    table = read_results(HERE / name)
    assert (len(table), table["reason"].count(), table["registers"].count()) == (3, 1, 2)
    assert plot_sweep(table, tmp_path / "s.csv") == [tmp_path / "s_heat.png"]
    write_results(table, tmp_path / "s.csv")
    assert (tmp_path / "s.csv").read_text() == (HERE / name).read_text()


@pytest.mark.nvfuser
def test_a_sweep_of_format_1_resumes(tmp_path):
    path = Path(shutil.copy(HERE / "sweep_v1.csv", tmp_path))
    before = path.read_text()
    command(f"sweep {SWEEP} --param tile_size1=128 --output {path}")
    assert path.read_text().startswith(before) and path.read_text().count("\n") == before.count("\n") + 1
    assert f",{metadata.version('tma-transpose')}," in path.read_text().removeprefix(before)


def test_a_benchmark_of_format_1_opens_whole(tmp_path):
    from tma_transpose.perf.bench import shares
    from tma_transpose.perf.plots import plot_bench
    from tma_transpose.perf.tables import read_results, write_results

    table = read_results(HERE / "bench_v1.csv")
    assert shares(table)["tma_transpose"].tolist() == pytest.approx([94.26, 80.98, (94.26 * 80.98) ** 0.5])
    plot_bench(table, tmp_path / "b.png")
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    write_results(table, tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == (HERE / "bench_v1.csv").read_text()
