"""Streams, graphs, threads, long runs, and the cache of compiled kernels."""

import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import T, assert_identical, plan_of, summed

import tma_transpose as tt
from tma_transpose.pytorch import permute, portable
from tma_transpose.pytorch.fusing import programs
from tma_transpose.runtime import driver, nvrtc, shape_classes
from tma_transpose.runtime.binaries import binary_of

uncached_binary_of = binary_of.__wrapped__


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path / "cache"))
    return plan_of(*summed(2, 1))


@pytest.fixture(params=["fuse", pytest.param("flag", marks=pytest.mark.nvfuser)])
def adding(request):
    """`T(x + number)` through each front end. `forget` drops its plans."""

    def call(x, number):
        return flag(fd, x, number)[0] if request.param == "flag" else fused[0](x, number)

    if request.param == "flag":
        from definitions import P, define, ops

        flag, fd = request.getfixturevalue("flag"), define(lambda x, k: P(ops.add(x, k)), torch.empty(8, 8), 1.0)
    fused = [tt.fuse(lambda x, number: T(x + number), strict=True)]
    call.forget = tt.uninstall if request.param == "flag" else fused.clear
    return call


def test_another_nvrtc_has_entries_of_its_own(plan, tmp_path, monkeypatch):
    uncached_binary_of(plan.kernel, plan.gpu)
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 6))
    uncached_binary_of(plan.kernel, plan.gpu)
    assert len(list((tmp_path / "cache/kernels").iterdir())) == 2


def test_a_warm_disk_cache_needs_no_compiling(plan, monkeypatch):
    first = uncached_binary_of(plan.kernel, plan.gpu)
    monkeypatch.delattr(nvrtc, "compile_source")
    assert uncached_binary_of(plan.kernel, plan.gpu) == first


def test_threads_compile_a_kernel_once_and_hold_up_no_other(plan, monkeypatch):
    real, compiled = nvrtc.compile_source, []
    has_begun, may_end = threading.Event(), threading.Event()

    def compile_source(text, *arguments):
        compiled.append(text)
        if text == compiled[0]:
            has_begun.set()
            assert may_end.wait(120)
        return real(text, *arguments)

    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    other = plan_of(*summed(1, 2))
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(uncached_binary_of, plan.kernel, plan.gpu) for _ in range(8)]
        assert has_begun.wait(120)
        uncached_binary_of(other.kernel, other.gpu)
        may_end.set()
    assert len({found.result() for found in waiting}) == 1 and len(compiled) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:200] + b"?" + b[201:]])
def test_a_damaged_entry_is_rebuilt(damage, plan, tmp_path):
    first = uncached_binary_of(plan.kernel, plan.gpu)
    (entry,) = (tmp_path / "cache/kernels").iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    assert uncached_binary_of(plan.kernel, plan.gpu) == first and entry.read_bytes() == whole


def test_a_folder_that_cannot_be_written_costs_only_time(plan, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where even root cannot make a folder")
    assert uncached_binary_of(plan.kernel, plan.gpu).cubin.startswith(b"\x7fELF")
    assert "cannot cache" in caplog.text


def test_a_full_disk_costs_only_time_and_leaves_no_half_entry(plan, tmp_path, caplog):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, hard))
    try:
        binary = uncached_binary_of(plan.kernel, plan.gpu)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert binary.cubin.startswith(b"\x7fELF") and not any((tmp_path / "cache/kernels").iterdir())


@pytest.mark.gpu
def test_it_runs_on_the_current_stream(launches):
    x = torch.zeros(512, 512, device="cuda")
    tt.transpose(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would overtake the fill
        found = tt.transpose(x.fill_(3))
        assert bool((found == 3).all()) and len(launches) == 2


@pytest.mark.gpu
def test_it_runs_on_the_tensors_device(launches):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.randn(256, 512, device=last)
    with torch.cuda.device(0):
        found = tt.transpose(x)
    assert found.device == last and torch.equal(found, x.T) and len(launches) == 1


@pytest.mark.gpu
def test_threads_share_one_kernel(adding, launches):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(256, 512, device="cuda")
            return all(torch.equal(adding(x, float(k + number)), x.T + (k + number)) for k in range(25))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert len(launches) == 200


@pytest.mark.gpu
def test_a_captured_graph_survives_the_eviction_of_its_plan(adding, launches):
    x = torch.randn(256, 512, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the very first call, so planning and loading are captured too
        fused, copied = adding(x, 2.0), tt.transpose(x)
    assert len(launches) == 2
    launches.clear()
    adding.forget()
    portable.CLASSES = shape_classes.ShapeClasses()  # `fresh_frontends` puts the old ones back
    for cached in (permute._planned, binary_of):
        cached.cache_clear()
    gc.collect()
    x.normal_()
    graph.replay()
    assert_identical(fused, T(x + 2))
    assert_identical(copied, x.T.contiguous())


@pytest.mark.gpu
def test_ten_thousand_shapes_keep_memory_bounded(adding):
    memory = torch.randn(4 * 1024 * 1024, device="cuda")
    shapes = [(1024 + 8 * i, 1024 + 8 * j) for i in range(100) for j in range(100)]

    def run(some):
        for place, (m, n) in enumerate(some):
            x = memory[: m * n].view(m, n)
            found = tt.transpose(x) if place % 4 else adding(x, 0.0)
        assert torch.equal(found, x.T)
        del found
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated(), driver.load_function.cache_info().currsize

    assert permute.REMEMBERED_SHAPES < 2000 * 3 // 4 and programs.REMEMBERED_SHAPES < 2000 // 4
    objects, on_gpu, modules = run(shapes[:2000])
    later_objects, later_on_gpu, later_modules = run(shapes[2000:])
    assert later_objects - objects < 8000  # a plan that was kept would leave dozens for each shape
    assert later_on_gpu == on_gpu and 0 < later_modules < modules + 8
