"""Real lowering and compilation, with no GPU, and each edit to nvFuser's source."""

import re
from dataclasses import replace

import pytest
import torch
from definitions import P, define, nv_dtype, ops, summed
from support import CONFLICTED, ONE_OF_EACH_SIZE, SETTINGS, meta, plan_of

import tma_transpose as tt
from tma_transpose.nvfuser import edits
from tma_transpose.nvfuser.lower import check_agreement, lower, tile_source
from tma_transpose.nvfuser.native import ir, working_on
from tma_transpose.nvfuser.renderer import render
from tma_transpose.nvfuser.schedule import schedule_fusion
from tma_transpose.perf.candidates import upstream_params
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import read_workloads
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.runtime.nvrtc import compile_source

WORKLOADS = [workload for workload in read_workloads() if workload.operation.in_nvfuser]
LOAD = r"cp\.async\.bulk\.tensor\.\dd\.shared::cluster\.global"
STORE = r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta"


def compiled(plan):
    found = compile_source(render(plan.kernel, plan.gpu).text, plan.gpu.capability)
    assert (found.local_bytes, found.static_shared_bytes) == (0, 0)
    assert f".target {plan.gpu.architecture}" in found.ptx
    return found.ptx


def unedited(plan):
    return lower(schedule_fusion(plan.kernel), plan.kernel.wide_indices)["kernel"]


@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", [*ONE_OF_EACH_SIZE, torch.bool], ids=str)
def test_each_setting_has_its_tma_instructions(dtype, setting, gpu):
    x = meta(3, 1008, 2000, dtype=dtype)
    ptx = compiled(plan_of(define(P, x), [x], KNOWN_GPUS[gpu], **SETTINGS[setting]))
    assert bool(re.search(LOAD, ptx)) == SETTINGS[setting]["use_tma_load"]
    assert bool(re.search(STORE, ptx)) == SETTINGS[setting]["use_tma_store"]


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads_compile_with_no_spills_and_an_aligned_arena(workload, gpu):
    plan = plan_of(workload.operation.ours(workload.dims), workload.inputs("meta"), KNOWN_GPUS[gpu])
    assert (".extern .shared .align 1024" in compiled(plan)) == bool(plan.kernel.buffers)


def test_indices_widen_for_large_tensors():
    small, large = (plan_of(*summed(1, 2, (size, size))) for size in (8192, 50000))
    assert "typedef int nvfuser_index_t" in tile_source(small.kernel).text
    assert "typedef int64_t nvfuser_index_t" in tile_source(large.kernel).text
    assert re.search(LOAD, compiled(large))


@pytest.mark.parametrize("policy", ["normal", "evict_first", "evict_last"])
@pytest.mark.parametrize(
    ("params", "field", "copy"),
    [
        (SETTINGS["FTT"], "cache_policy", LOAD),
        (SETTINGS["FTT"], "store_cache_policy", STORE),
    ],
)
def test_cache_policy_reaches_every_kind_of_copy(params, field, copy, policy):
    policies = {"cache_policy": "normal", "store_cache_policy": "normal", field: policy}
    lines = compiled(plan_of(define(P, x := meta(1024, 1024)), [x], **policies, **params)).splitlines()
    copies = [line for line in lines if re.search(copy, line)]
    hinted = [line for line in lines if f"L2::{policy}" in line and "L2::cache_hint" in line]
    assert copies and hinted == ([] if policy == "normal" else copies)


def test_shared_barrier_issues_every_load_before_the_one_wait():
    code = tile_source(plan_of(*summed(3, 3), tile_size2=64).kernel).kernel
    before, after = code.split("mbarrier::waitParity")
    assert before.count("cpAsyncBulkTensorTileG2S(") == 6 and "G2S" not in after
    assert code.count("arriveExpectTX") == 1


def test_shared_barrier_fences_before_the_barrier_that_precedes_a_store():
    code = tile_source(plan_of(*summed(2, 1)).kernel).kernel
    assert re.search(r"fenceAsyncProxy\(\);\s+__syncthreads\(\);\s+if \(Hopper::electSync.*\n.*S2G", code)


def test_a_read_before_its_wait_is_found():
    x = meta(1024, 1024)
    plan = plan_of(define(lambda x, y: [P(ops.add(x, y)), P(x)], x, x), [x, x])
    code = tile_source(plan.kernel).kernel
    assert not edits.reads_before_wait(code)
    assert edits.reads_before_wait(code.replace(edits.WAIT, ""))
    assert edits.reads_before_wait(code.replace(edits.WAIT, "") + edits.WAIT)


def test_planned_arena_gives_a_store_its_own_buffer():
    plan = plan_of(*summed(2, 1))
    offsets = re.findall(r"\(array \+ (\d+)\)", tile_source(plan.kernel).kernel)
    assert sorted(map(int, offsets)) == sorted(buffer.offset for buffer in plan.kernel.buffers)
    assert len(set(offsets)) == 4


def test_planned_arena_undoes_an_alias_between_dtypes():
    x = meta(1024, 1024, dtype=torch.bfloat16)
    plan = plan_of(define(lambda x: P(ops.cast(x, nv_dtype(torch.float16))), x), [x], **SETTINGS["FTT"])
    assert "Alias" not in tile_source(plan.kernel).kernel and re.search(STORE, compiled(plan))


def test_entry_point_and_barrier_runtime():
    plan = plan_of(*summed(1, 2))
    ptx = compiled(plan)
    assert ".entry tma_transpose_nvfuser(" in ptx and f".maxntid {plan.kernel.threads}" in ptx
    assert "fence.mbarrier_init" in ptx


@pytest.mark.parametrize("instruction", ["mbarrier.try_wait.parity", "fence.proxy.async"])
def test_memory_clobbers(instruction):
    text = tile_source(plan_of(*summed(2, 1), **SETTINGS["TTT"]).kernel).text
    statements = [found for found in re.findall(r"asm volatile\(.*?\);\n", text, re.DOTALL) if instruction in found]
    assert statements and all(found.endswith(': "memory");\n') for found in statements)


def test_the_fence_covers_only_shared_memory():
    text = tile_source(plan_of(*summed(2, 1), **SETTINGS["TTT"]).kernel).text
    assert re.findall(r"fence\.proxy\.async[^;]*", text) == ["fence.proxy.async.shared::cta"]


def test_separate_registers():
    plan = plan_of(*summed(2, 2), method="registers")
    assert "Alias Allocation - register" in unedited(plan)
    assert "auto&" not in tile_source(plan.kernel).kernel


def test_separate_registers_of_another_dtype():
    alias = "// Alias Allocation (changing dtype) - register\n  auto T9 = *reinterpret_cast<Array<float, 2, 1>*>(&T1);"
    assert edits.separate_registers(alias) == "Array<float, 2, 1> T9;"


def test_float_clamp_and_packed_conversion():
    inputs = [meta(4096, 4096, dtype=torch.bfloat16), meta()]
    plan = plan_of(OPERATIONS["cast_both"].definition((1, 0), inputs), inputs)
    ptx = compiled(plan)
    assert ".f64" not in ptx
    assert "pack_e4m3<" in tile_source(plan.kernel).kernel and "cvt.rn.satfinite.e4m3x2.f32" in ptx


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("entry_point", lambda kernel: edits.entry_point("", 128)),
        ("separate_registers", lambda kernel: edits.separate_registers("// Alias Allocation - register\n?")),
        ("planned_arena", lambda kernel: edits.planned_arena("", kernel, {})),
        ("shared_barrier", lambda kernel: edits.shared_barrier(edits.ARENA + "}\n", kernel, {"T1": 0})),
        ("barrier_runtime", lambda kernel: edits.barrier_runtime("")),
        ("memory_clobbers", lambda kernel: edits.memory_clobbers("", "")),
        ("cache_policy", lambda kernel: edits.cache_policy("", "evict_last", "normal")),
        ("float_clamp", lambda kernel: edits.float_clamp("")),
        ("packed_conversion", lambda kernel: edits.packed_conversion("", "__float2e4m3(*reinterpret_cast<Array")),
        ("float_abs", lambda kernel: edits.float_abs("")),
    ],
)
def test_an_edit_that_does_not_match_raises(name, edit):
    with pytest.raises(tt.ValidationError, match=f"the edit `{name}`"):
        edit(plan_of(*summed(1, 2)).kernel)


@pytest.mark.parametrize("field", ["threads", "tile_free", "tile_swizzled"])
def test_a_plan_that_disagrees_with_the_lowered_kernel_is_refused(field):
    kernel = plan_of(*summed(1, 2)).kernel
    scheduled = schedule_fusion(kernel)
    operands = {ir.name(tensor): place for place, tensor in enumerate(scheduled.operands)}
    buffers = {ir.name(tensor): place for place, tensor in scheduled.buffers.items()}
    other = replace(kernel, **{field: getattr(kernel, field) * 2})
    with pytest.raises(tt.ValidationError, match="nvFuser and the plan disagree"):
        check_agreement(other, lower(scheduled, False), operands, buffers)


def test_explain_reports_nvfusers_padding():
    found = tt.explain(*summed(2, 2), tt.TransposeParams(is_output_smem_transpose=False))
    assert found.shared_memory_waste_bytes > 0 and found.waste_costs_a_block is False
    assert "would waste" in str(found) and found.kernel_name == "tma_transpose_nvfuser"


def test_the_bank_validator_finds_at_least_what_nvfuser_finds():
    cases = [(dtype, params) for dtype, params, _ in CONFLICTED]
    cases += [(dtype, SETTINGS[name]) for dtype in ONE_OF_EACH_SIZE for name in ("FTF", "TTT")]
    theirs = []
    for dtype, params in cases:
        plan = plan_of(define(P, x := meta(4096, 4096, dtype=dtype)), [x], **params)
        with working_on(fusion := schedule_fusion(plan.kernel).fusion):
            theirs.append(max((max(ways) for ways in ir.bank_conflicts(fusion)), default=1))
        assert tt.validators.bank_conflict_ways(plan) >= theirs[-1], plan.params
    assert max(theirs) > 1


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w.op != "copy"], ids=lambda w: w.name)
def test_the_flag_and_fuse_get_one_plan(workload):
    operation, inputs = workload.operation, workload.inputs("meta")
    ours, flagged = (
        tt.explain(t, inputs) for t in (operation.ours(workload.dims), operation.definition(workload.dims, inputs))
    )
    assert ours.params == flagged.params
    generator = "tiles" if workload.op in ("delayed", "pad_tokens", "uneven_join", "pad_by_one") else "nvfuser"
    kinds = ("runs", "runs") if ours.params.method == "runs" else ("tiles", generator)
    assert [ours.kernel_name, flagged.kernel_name] == [f"tma_transpose_{kind}" for kind in kinds]


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w.group in ("aligned", "fused")], ids=lambda w: w.name)
def test_the_upstream_baseline_has_a_plan_of_256_threads(workload):
    fd = workload.operation.definition(workload.dims, inputs := workload.inputs("meta"))
    assert plan_of(fd, inputs, **upstream_params(fd, inputs).given()).kernel.threads == 256
