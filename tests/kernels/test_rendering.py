"""Our renderers, compiled with no GPU, and their values under every parameter."""

import re
from dataclasses import replace

import pytest
import torch
from support import FP8, ONE_OF_EACH_SIZE, SETTINGS, T, assert_identical, meta, plan_of, random_bits, summed

import tma_transpose as tt
from tma_transpose.ir.problem import Problem
from tma_transpose.kernels import render
from tma_transpose.perf.workloads import read_workloads
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100, KNOWN_GPUS
from tma_transpose.runtime import nvrtc
from tma_transpose.runtime.binaries import has_spills
from tma_transpose.runtime.nvrtc import compile_source
from tma_transpose.targets import analyze_target

LOAD = r"cp\.async\.bulk\.tensor\.\dd\.shared::cta\.global"
STORE = r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta"


def compiled(plan):
    found = compile_source(render(plan.kernel, plan.gpu).text, plan.gpu.capability)
    assert (found.local_bytes, found.static_shared_bytes) == (0, 0)
    assert f".target {plan.gpu.architecture}" in found.ptx and ".entry tma_transpose" in found.ptx
    return found.ptx


@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_each_setting_has_its_tma_instructions(dtype, setting, gpu):
    ptx = compiled(plan_of(T, [meta(3, 1008, 2000, dtype=dtype)], KNOWN_GPUS[gpu], **SETTINGS[setting]))
    assert bool(re.search(LOAD, ptx)) == SETTINGS[setting]["use_tma_load"]
    assert bool(re.search(STORE, ptx)) == SETTINGS[setting]["use_tma_store"]


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("workload", read_workloads(), ids=lambda workload: workload.name)
def test_workloads_compile_with_no_spills_and_an_aligned_arena(workload, gpu):
    problem = analyze_target(workload.operation.ours(workload.dims), workload.inputs("meta"))[0].problem
    plan = make_plan(problem, KNOWN_GPUS[gpu], spills=has_spills)
    assert not plan.kernel.buffers or ".extern .shared .align 1024" in compiled(plan)


def test_the_run_kernels_shifted_stores_stay_whole():
    ptx = compiled(plan_of(T, [meta(8191, 8193, dtype=torch.bfloat16)], method="runs"))
    assert set(re.findall(r"st\.global(?:\.cs)?\.(v4|[bu]\d+)", ptx)) in ({"v4", "u16"}, {"v4", "b16"})


@pytest.mark.parametrize("policy", ["normal", "evict_first", "evict_last"])
@pytest.mark.parametrize(
    ("params", "field", "copy"),
    [
        (SETTINGS["FTT"], "cache_policy", LOAD),
        (SETTINGS["FTT"], "store_cache_policy", STORE),
        ({"method": "runs", "use_tma_load": True}, "cache_policy", r"cp\.async\.bulk\.shared::cta\.global"),
    ],
)
def test_cache_policy_reaches_every_kind_of_copy(params, field, copy, policy):
    policies = {"cache_policy": "normal", "store_cache_policy": "normal", field: policy}
    lines = compiled(plan_of(T, [meta(1024, 1024)], **policies, **params)).splitlines()
    copies = [line for line in lines if re.search(copy, line)]
    hinted = [line for line in lines if f"L2::{policy}" in line and "L2::cache_hint" in line]
    assert copies and hinted == ([] if policy == "normal" else copies)


def test_floats_are_rounded_to_fp8_in_pairs():
    plan = plan_of(lambda x: T(x.to(FP8)), [meta(4096, 4096)])
    per_thread = plan.kernel.steps * plan.kernel.chunk * plan.kernel.width
    assert compiled(plan).count("cvt.rn.satfinite.e4m3x2.f32") == per_thread // 2


@pytest.mark.parametrize("method", ["tma", "runs"])
def test_sm_120_gets_no_cluster_addresses_and_24_blocks(method):
    card = replace(H100, capability=(12, 0), threads_per_sm=1536, shared_bytes_per_sm=100 * 1024)
    assert "shared::cluster" not in compiled(plan_of(T, [meta(1024, 1024)], card, method=method, use_tma_load=True))
    assert (card.resident_blocks(32, 0), H100.resident_blocks(32, 0)) == (24, 32)


@pytest.mark.parametrize("shape", [(8192, 8192), (8191, 8193)])
def test_a_card_that_reports_no_memory_clock_gets_a_plan(shape):
    assert plan_of(T, [meta(*shape)], replace(H100, bytes_per_second=0)).params == plan_of(T, [meta(*shape)]).params


@pytest.mark.parametrize(("capability", "target", "is_ptx"), [((10, 9), "sm_100", False), ((99, 0), "sm_120", True)])
def test_a_card_that_nvrtc_does_not_know_gets_its_familys_code_or_ptx(capability, target, is_ptx):
    found = compile_source(render(plan_of(*summed(2, 1)).kernel, H100).text, capability)
    assert re.search(rf"\.target {target}\n", found.ptx) and found.cubin.startswith(b"\x7fELF") != is_ptx


def test_a_b300_gets_no_other_chips_code_from_an_older_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "known_capabilities", lambda: [(9, 0), (10, 0), (10, 1), (12, 0)])
    assert ".target sm_100\n" in compile_source(render(plan_of(*summed(2, 1)).kernel, H100).text, (10, 3)).ptx


@pytest.mark.parametrize(
    "function",
    [T, lambda x: T(x[1:, 1:].roll(3, 0)), lambda x: tt.quantize(x, (1, 128))],
    ids=["tiles", "runs", "blocks"],
)
def test_the_explained_source_compiles_by_itself(function, monkeypatch, tmp_path):
    source = tt.explain(function, [meta(2048, 2048)]).source
    monkeypatch.setattr(nvrtc, "HEADERS", tmp_path)
    assert "cp.async.bulk.tensor" in source and compile_source(source, (9, 0)).cubin.startswith(b"\x7fELF")


def test_explain_shows_local_memory():
    found = tt.explain(lambda x: T(x.sin()), [meta(512, 512, dtype=torch.float64)])
    assert found.local_memory_bytes and f"local memory    {found.local_memory_bytes} bytes" in str(found)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_copies_are_bit_exact_in_each_setting(dtype, setting, device, launches):
    x = random_bits((2, 48, 3, 176), dtype, device)
    found = tt.fuse(lambda x: T(x, (2, 0, 3, 1)), tt.TransposeParams(**SETTINGS[setting]), strict=True)(x)
    assert_identical(found, T(x, (2, 0, 3, 1)))
    assert launches.names == ["tma_transpose_tiles"] and SETTINGS[setting].items() <= launches[0].params.given().items()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {"tile_size2": 128},
        {"tile_size2": 128, "is_output_smem_transpose": False},
        {"tile_size2": 16, "tile_size1": 96, "chunks_per_thread": 4},
        {"interleave_rows": False, "elements_per_chunk": 2, "sub_tile_width": 8, "lanes_along_free_side": 4},
        {"tile_order": "input", "store_cache_policy": "evict_first", "use_tma_store": True},
        {"cache_policy": "evict_last", "resident_blocks": 2},
        {"method": "registers"},
        {"method": "registers", "tile_size1": 256, "tile_size2": 256, "chunks_per_thread": 64},
    ],
    ids=str,
)
def test_parameters_change_no_value(params, wide, device, launches, monkeypatch):
    def function(x, y, bias):
        return T(x + y + bias)

    monkeypatch.setattr(Problem, "needs_wide_indices", wide)
    inputs = [torch.randint(-20, 20, shape, device=device).bfloat16() for shape in ((2, 200, 264), (200, 264), (264,))]
    assert_identical(tt.fuse(function, tt.TransposeParams(**params), strict=True)(*inputs), function(*inputs))
    assert params.items() <= launches[0].params.given().items() and launches[0].kernel.wide_indices == wide
