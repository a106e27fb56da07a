import gc
import logging
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from emulator import EmulatedLauncher

import tma_transpose as tt
from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.planning.gpu import H100
from tma_transpose.pytorch import cast, dequantize, permute, portable, quantize
from tma_transpose.runtime import launch
from tma_transpose.runtime.launch import Launcher
from tma_transpose.runtime.shape_classes import ShapeClasses

pytest.register_assert_rewrite("support", "cases", "functions", "programs", "quantizing", "fp8_reference")
HAS_NVFUSER = why_no_nvfuser() is None
collect_ignore = [] if HAS_NVFUSER else ["nvfuser"]
HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, where there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: there is no GPU with TMA")
    logging.getLogger("torch.__trace").disabled = True  # pytest would keep its records, and each model with them
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_report_header():
    return [] if HAS_NVFUSER else f"left out: the tests of the flag, because {why_no_nvfuser()}"


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("nvfuser") and not HAS_NVFUSER]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Each full collection of garbage would walk all of torch, and tracing makes many."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU with TMA")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the workers share the GPU


@pytest.fixture(scope="session", autouse=True)
def untimed_guards():
    """Dynamo times each graph's guards for its log, which takes a third of the time of a small function's trace."""
    with patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0):
        yield


@pytest.fixture
def fresh_frontends(monkeypatch):
    monkeypatch.setattr(portable, "CLASSES", ShapeClasses())
    plans = permute._planned, cast._planned, quantize._planned, dequantize._planned
    caches = *plans, portable.has_kernels, portable.warn_once
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def emulated(monkeypatch, fresh_frontends):
    """CPU tensors are planned for an H100, and their kernels run in the emulator."""
    monkeypatch.setattr(launch, "gpu_of", lambda device: H100)
    monkeypatch.setattr(launch, "Launcher", EmulatedLauncher)
    return "cpu"


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("emulated") if request.param == "emulator" else "cuda"


class Launches(list):
    """Plans, with the names of their kernels beside them."""

    def __init__(self):
        self.names = []

    def clear(self):
        super().clear()
        self.names.clear()


@pytest.fixture
def launches(monkeypatch, fresh_frontends):
    """The plan of every launch of our kernels, which is of the first shape in its class. A fallback leaves none."""
    plans = Launches()

    def spy_on(launcher):
        real = launcher.launch

        def call(self, *arguments):
            plans.append(self.plan)
            plans.names.append(self.name)
            real(self, *arguments)

        monkeypatch.setattr(launcher, "launch", call)

    spy_on(EmulatedLauncher)
    spy_on(Launcher)
    return plans


@pytest.fixture
def flag():
    """`execute` with the option on."""
    tt.install()
    yield lambda fd, *inputs: fd.execute(inputs, _enable_options=["tma_transpose"])
    tt.uninstall()


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    counts = sum(
        (Counter(found) for report in reports for name, found in report.user_properties if name == "generated"),
        Counter(),
    )
    if counts:
        ours = counts.total() - counts["declined"]
        terminalreporter.write_line(
            f"generated GPU cases: {counts.total()}, of which {ours} on our kernels: {dict(counts)}"
        )
