"""What the launcher hands to the driver, and in which context."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from support import T, meta, plan_of

import tma_transpose as tt
from tma_transpose.errors import CudaError
from tma_transpose.runtime import driver, launch

PRIMARY, OTHER_DEVICES, GREEN = 16, 17, 32


def variable(library, name):
    return ctypes.c_uint64.in_dll(library, name)


@pytest.fixture
def library(tmp_path, monkeypatch):
    source = Path(__file__).with_name("recording_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / "driver.so"], check=True)
    loaded = ctypes.CDLL(str(tmp_path / "driver.so"))
    monkeypatch.setattr(driver, "library", lambda: loaded)
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    for name in ("primary_context", "load_function"):  # a real driver's handles stay in the real caches
        monkeypatch.setattr(driver, name, cache(getattr(driver, name).__wrapped__))
    variable(loaded, "current").value = PRIMARY
    return loaded


@pytest.fixture
def launcher(library):
    return launch.Launcher(plan_of(T, [meta(160, 320)]), torch.device("cuda", 0))


def test_each_launch_has_its_own_shapes_grid_and_tensor_map(library, launcher):
    plans = launcher.plan, plan_of(T, [meta(224, 480)])
    assert plans[0].kernel == plans[1].kernel and plans[0].grid != plans[1].grid
    geometries = None, launcher.arguments.geometry_of(plans[1])
    for address, which in zip(range(4096, 2**20, 4096), [0, 0, 1, 1, 0, 1], strict=False):
        launcher.launch([address, 2**30], (), geometries[which])
        (sizes, pitches), found = (
            plans[which].tensor_maps[0].extents,
            (ctypes.c_uint64 * 10).in_dll(library, "first_map"),
        )
        assert (found[0], *filter(None, found[1:])) == (address, *sizes, *pitches)
        assert tuple((ctypes.c_uint * 3).in_dll(library, "grid")) == plans[which].grid


@pytest.mark.parametrize(("status", "error"), [(223, tt.SetupError), (300, tt.SetupError), (2, CudaError)])
def test_a_module_that_the_driver_cannot_use_is_told_from_other_errors(status, error, library):
    variable(library, "refusal").value = status
    with pytest.raises(error, match="cuModuleLoadData"):
        launch.Launcher(plan_of(T, [meta(160, 320)]), torch.device("cuda", 0))


def test_a_launch_that_fails_half_way_spoils_no_later_one(library, launcher):
    launcher.launch([4096, 2**30])
    with pytest.raises(CudaError, match="cuTensorMapEncodeTiled"):
        launcher.launch([4097, 2**30], (), launcher.arguments.geometry_of(plan_of(T, [meta(224, 480)])))
    launcher.launch([4096, 2**30])
    assert tuple((ctypes.c_uint * 3).in_dll(library, "grid")) == launcher.plan.grid


@pytest.mark.parametrize(
    ("current", "used"), [(PRIMARY, PRIMARY), (0, PRIMARY), (OTHER_DEVICES, PRIMARY), (GREEN, GREEN)]
)
def test_it_launches_in_the_callers_context_if_that_is_on_the_device(current, used, library, launcher):
    variable(library, "current").value, variable(library, "number").value = current, GREEN
    for _ in range(3):
        launcher.launch([4096, 2**30])
    found = [variable(library, name).value for name in ("launched_in", "launched_function", "current", "loads")]
    assert found == [used, used, current, 1 + (used == GREEN)]


def test_each_launch_is_on_the_stream_that_is_current_then(library, launcher, monkeypatch):
    for stream in (2**40, 7, 0):
        monkeypatch.setattr(launch, "current_stream", {0: stream}.get)
        launcher.launch([4096, 2**30])
        assert variable(library, "launched_on").value == stream


def test_a_new_context_with_an_old_handle_gets_its_own_function(library, launcher):
    variable(library, "current").value = GREEN
    for number in (100, 101):
        variable(library, "number").value = number
        launcher.launch([4096, 2**30])
        assert variable(library, "launched_function").value == number


@pytest.mark.gpu
def test_in_a_green_context_it_waits_for_the_work_before_it(launches):
    x = torch.zeros(512, 512, device="cuda")
    tt.transpose(x)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=x.device.index)
    context.set_context()
    try:
        for n in range(1, 4):
            torch.cuda._sleep(200_000_000)
            assert bool((tt.transpose(x.fill_(n)) == n).all())
    finally:
        context.pop_context()
    assert len(launches) == 4
