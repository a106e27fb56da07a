"""What was released keeps working: the names, arguments, flags and op schemas of version 0.1.0, and its files."""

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

HERE = Path(__file__).parent
# Module -> name -> the parameters as they were released. A later release may only append optional ones.
CALLS = {
    "tma_transpose": {
        "permute": "x, dims, *, out=None, pad=False",
        "transpose": "x, dim0=-2, dim1=-1, *, out=None, pad=False",
        "contiguous": "x, memory_format=torch.contiguous_format",
        "cast_transpose": "x, dtype, scale=None",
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
    "tma_transpose.perf.workloads": {
        "parse_workload": "shape, dims, dtype, op='', name='', group=''",
        "read_workloads": "path=SHIPPED",
        "random_workloads": "count, seed=0",
        "Workload": "name, group, op, dtype, shape, dims",
    },
    "tma_transpose.perf.bench": {"prepare": "workload, names", "measure": "workload, runs", "shares": "results"},
    "tma_transpose.perf.sweep": {
        "parse_grid": "settings",
        "run_sweep": "cases, path, gpu, timed, consumer=False",
        "best_points": "table",
    },
    "tma_transpose.perf.tables": {"read_results": "path", "write_results": "table, path", "show": "table, title"},
    "tma_transpose.perf.plots": {"plot_sweep": "table, results", "plot_bench": "table, path"},
    "tma_transpose.perf.timing": {"Replay": "run, sets", "time_replays": "replays, copies", "set_count": "moved_bytes"},
    "tma_transpose.perf.checking": {"check_outputs": "candidate, workload, inputs, outputs", "same_bits": "a, b"},
    "tma_transpose.perf.overheads": {"measure_overheads": ""},
    "tma_transpose.perf.tune": {"tune": "fd_or_fn, inputs"},
    "tma_transpose.perf.benchmark": {"bench": "shape=None, dims='', dtype=None, op='', workloads=None, only=None"},
    "tma_transpose.perf.parameter_sweep": {"sweep": "shape=None, dims='', dtype=None, op='', workloads=None"},
    "tma_transpose.planner": {"make_plan": "problem, gpu, params=None"},
    "tma_transpose.planning.problem": {"copy_problem": "sizes, itemsize, source, target"},
    "tma_transpose.planning.tensor_map": {"TensorMap": "name, itemsize, sizes, strides, box, swizzle=0, address=0"},
    "tma_transpose.planning.plan": {"Buffer": "name, use, offset, size, swizzle=0, operand=None"},
    "tma_transpose.planning.gpu": {"Gpu": "name, capability, multiprocessors, bytes_per_second, l2_bytes"},
    "tma_transpose.frontends.fuse": {"Fused": "fn, params, strict"},
    "tma_transpose.frontends.permute": {"transpose": "x, dim0=-2, dim1=-1"},
    "tma_transpose.frontends.explain": {"Explanation": "reason=None, plan=None, params=None"},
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
    "explain": "--shape --dims --dtype --inputs --outputs --gpu --source --banks --json",
    "bench": f"{WORKLOAD_FLAGS} --random --peer --overheads --no-overheads",
    "sweep": f"{WORKLOAD_FLAGS} --param --gpu --consumer --no-consumer",
}
SCHEMAS = [
    "tma_transpose::permute(Tensor x, SymInt[] dims, bool pad) -> Tensor",
    "tma_transpose::permute_out(Tensor x, SymInt[] dims, Tensor(a2!) out) -> ()",
    "tma_transpose::cast_transpose(Tensor x, ScalarType dtype, Tensor? scale, float number) -> (Tensor, Tensor)",
]
SWEEP = "--shape 1024,1024 --op add_relu --param tile_size1=20,64 --gpu h100"  # what wrote sweep_v1.csv


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in CALLS.items() for name in names])
def test_a_call_takes_its_released_arguments(module, name):
    from tma_transpose.perf.workloads import SHIPPED
    from tma_transpose.planning.gpu import H100

    released = eval(f"lambda {CALLS[module][name]}: None", {"torch": torch, "H100": H100, "SHIPPED": SHIPPED})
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
    from tma_transpose.frontends.command import app  # scripts that pip wrote for 0.1.0 import this

    options = typer.main.get_command(app).commands[name].params
    assert set(FLAGS[name].split()) <= {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def test_the_benchmark_keeps_its_peers_and_operations():
    from tma_transpose.perf.candidates import CANDIDATES, OURS
    from tma_transpose.perf.operations import OPERATIONS

    peers = {"fuse", "upstream", "eager", "nvfuser", "compile", "max_autotune", "triton"}
    assert OURS == "tma_transpose" and {OURS, *peers} <= CANDIDATES.keys()
    operations = "copy add_relu silu_gate add_other_layout bias gelu_position two_outputs cast_both"
    assert set(operations.split()) <= OPERATIONS.keys()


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


def test_a_sweep_of_format_1_opens_whole(tmp_path):
    from tma_transpose.perf.plots import plot_sweep
    from tma_transpose.perf.tables import read_results, write_results

    table = read_results(HERE / "sweep_v1.csv")
    assert (len(table), table["reason"].count(), table["registers"].count()) == (3, 1, 2)
    assert plot_sweep(table, tmp_path / "s.csv") == [tmp_path / "s_heat.png"]
    write_results(table, tmp_path / "s.csv")
    assert (tmp_path / "s.csv").read_text() == (HERE / "sweep_v1.csv").read_text()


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
