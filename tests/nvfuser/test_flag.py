"""The option flag, on real FusionDefinitions."""

import logging
import threading

import pytest
import torch
from definitions import P, define, ops
from support import assert_identical, run_python

import tma_transpose as tt
from tma_transpose.nvfuser import stock
from tma_transpose.nvfuser.native import nv
from tma_transpose.nvfuser.options import compiler_options
from tma_transpose.runtime import binaries, call, nvrtc

STOCK_EXECUTE = nv.FusionDefinition.execute


def add_relu(x, y):
    return P(ops.relu(ops.add(x, y)))


@pytest.fixture
def inputs(device):
    return list(torch.randn(2, 72, 136, device=device))


def test_the_option_runs_our_kernel(inputs, flag, launches):
    (found,) = flag(define(add_relu, *inputs), *inputs)
    assert_identical(found, sum(inputs).relu().T.contiguous())
    assert [plan.params.is_output_smem_transpose for plan in launches] == [True]


def test_enabled_turns_it_on_for_one_thread(inputs, flag, launches):
    from tma_transpose.nvfuser.flag import _is_enabled

    seen = []
    with tt.enabled():
        define(add_relu, *inputs).execute(inputs)
        thread = threading.Thread(target=lambda: seen.append(_is_enabled.get()))
        thread.start()
        thread.join()
    assert len(launches) == 1 and seen == [False] and not _is_enabled.get()


def test_install_twice_then_uninstall_restores_execute():
    tt.install()
    tt.install()
    assert nv.FusionDefinition.execute is not STOCK_EXECUTE
    tt.uninstall()
    assert nv.FusionDefinition.execute is STOCK_EXECUTE


@pytest.mark.gpu
def test_with_the_flag_off_stock_nvfuser_runs(flag, launches):
    inputs = list(torch.randn(2, 256, 512, device="cuda"))
    fd = define(add_relu, *inputs)
    before, ours, after = fd.execute(inputs), flag(fd, *inputs), fd.execute(inputs)
    assert len(launches) == 1
    assert_identical(*ours, *before)
    assert_identical(*ours, *after)


@pytest.mark.gpu
def test_a_refusal_is_logged_and_stock_nvfuser_runs(flag, launches, caplog):
    x = torch.randn(256, 512, device="cuda")
    with caplog.at_level(logging.INFO, "tma_transpose"):
        (found,) = flag(define(lambda x: ops.sum(x, [0]), x), x)
    torch.testing.assert_close(found, x.sum(0), rtol=1e-4, atol=1e-4)
    assert not launches and "reduction" in caplog.text


@pytest.mark.gpu
def test_a_misspelt_option_gets_nvfusers_error(flag):
    x = torch.randn(64, 64, device="cuda")
    with pytest.raises(RuntimeError, match="Unrecognized enable_option"):
        define(P, x).execute([x], _enable_options=["tma_transpose", "tma_transpos"])


@pytest.mark.gpu
@pytest.mark.parametrize("where", [0, "cuda:0", torch.device("cuda", 0)], ids=repr)
def test_the_device_argument(where, flag, launches):
    x = torch.randn(64, 64, device="cuda:0")
    assert_identical(*define(P, x).execute([x], device=where, _enable_options=["tma_transpose"]), x.T.contiguous())
    assert len(launches) == 1


def test_repro_inputs_are_saved(inputs, flag, launches):
    fd = define(add_relu, *inputs)
    fd.execute(inputs, save_repro_inputs=True, _enable_options=["tma_transpose"])
    assert len(launches) == 1 and [x.shape for x in fd.fake_inputs] == [x.shape for x in inputs]
    assert fd.last_repro_script() == fd.repro_script_for(inputs)


def test_other_options_are_honoured_or_left_to_nvfuser():
    assert compiler_options(("kernel_lineinfo", "fuse_matmul"), ("fma",)) == ("--fmad=false", "--generate-line-info")
    with pytest.raises(tt.Unsupported, match="kernel_profile"):
        compiler_options(("kernel_profile",), ())


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("NVFUSER_DUMP", "launch_param", "own schedulers can honour NVFUSER_DUMP"),
        ("NVFUSER_MAX_REG_COUNT", "64", "own schedulers can honour NVFUSER_MAX_REG_COUNT"),
        ("NVFUSER_PROF", "enable.nocupti", "profiler is on"),
    ],
)
def test_a_variable_that_watches_stock_nvfuser_leaves_the_fusion_to_it(variable, value, cause):
    code = """
import contextlib, logging, sys, torch
sys.path.insert(0, "tests")
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
from definitions import P, define
import tma_transpose as tt
x = torch.empty(64, 64)
with tt.enabled(), contextlib.suppress(RuntimeError):  # stock nvFuser takes no CPU tensor
    define(P, x).execute([x])
"""
    assert cause in run_python(code, **{variable: value})


@pytest.mark.gpu
def test_the_profiler_sees_stock_nvfusers_kernel(flag, launches):
    fd = define(P, x := torch.randn(256, 512, device="cuda"))
    with nv.PythonProfiler() as profiler:
        assert_identical(*flag(fd, x), x.T.contiguous())
    assert len(profiler.profile.kernel_profiles) == 1 and not launches
    flag(fd, x)
    assert len(launches) == 1


def test_shardings_after_our_kernel_are_an_error_and_no_crash(inputs, flag, launches):
    flag(fd := define(add_relu, *inputs), *inputs)
    tt.uninstall()
    with pytest.raises(RuntimeError, match="Execute it once without the option"):
        fd.fec.get_output_shardings()
    assert len(launches) == 1


def test_the_shardings_of_a_fusion_that_stock_nvfuser_always_runs_are_left_to_it(flag):
    fd = define(lambda x: ops.sum(x, [0]), x := torch.ones(64, 64))
    with pytest.raises(RuntimeError):  # stock nvFuser, on the CPU
        flag(fd, x)
    assert fd.fec not in stock.bypassed


@pytest.mark.parametrize("disabled", [[], ["index_hoist"]])
def test_a_declined_permute_in_place_never_reaches_stock_nvfuser_as_it_is(disabled, flag):
    """On the CPU, stock nvFuser refuses the copy that it gets, and so no cache has run."""
    fd = define(lambda x: [(ops.permute(x, [1, 0]), x), ops.sum(x, [0])], x := torch.ones(64, 64))
    with pytest.raises(RuntimeError):
        fd.execute([x], _enable_options=["tma_transpose"], _disable_options=disabled)
    assert stock._out_of_place[fd].targets == [(0, False), (None, True)]
    with pytest.raises(RuntimeError, match="Execute it once without the option"):
        fd.fec.get_output_shardings()


@pytest.mark.gpu
def test_disabling_fma_rounds_twice(flag, launches):
    x, y, z = inputs = list(torch.randn(3, 128, 128, device="cuda"))
    fd = define(lambda x, y, z: P(ops.add(ops.mul(x, y), z)), *inputs)
    (twice,) = fd.execute(inputs, _enable_options=["tma_transpose"], _disable_options=["fma"])
    assert_identical(twice, (x * y + z).T.contiguous())
    assert not torch.equal(*flag(fd, *inputs), twice) and len(launches) == 2


def test_a_repeat_does_not_plan_and_a_new_shape_does_not_compile(inputs, device, flag, launches, monkeypatch):
    fd = define(add_relu, *inputs)
    flag(fd, *inputs)
    with monkeypatch.context() as patch:
        patch.delattr(call, "make_plan")
        flag(fd, *inputs)
    monkeypatch.delattr(nvrtc, "compile_source")
    monkeypatch.delattr(binaries, "_built")
    larger = list(torch.randn(2, 88, 152, device=device))
    assert_identical(*flag(fd, *larger), sum(larger).relu().T.contiguous())
    assert len(launches) == 3 and launches[0].kernel == launches[2].kernel


def test_the_token_moves_out_of_nvfusers_variable_and_reaches_a_child():
    child = "import tma_transpose as tt, tma_transpose.nvfuser.flag as f; tt.install(); print(f._is_always_on)"
    printed = run_python(
        "import os, subprocess, sys, tma_transpose as tt; tt.install()\n"
        f"print(os.environ['NVFUSER_ENABLE'], flush=True); subprocess.run([sys.executable, '-c', {child!r}])",
        NVFUSER_ENABLE="fuse_matmul,tma_transpose",
    )
    assert printed.split() == ["fuse_matmul", "True"]


@pytest.mark.gpu
def test_the_variable_runs_our_kernel_and_stock_nvfuser_does_not_abort():
    code = """
import sys, torch
sys.path.insert(0, "tests")
import tma_transpose as tt
tt.install()
from definitions import P, define, ops
from tma_transpose.runtime import driver
x = torch.randn(256, 512, device="cuda")
assert torch.equal(*define(P, x).execute([x]), x.T)
assert torch.equal(*define(ops.neg, x).execute([x]), -x)
print(driver.load_function.cache_info().currsize)
"""
    assert run_python(code, NVFUSER_ENABLE="tma_transpose") == "1"


@pytest.mark.gpu
def test_a_child_that_is_forked_after_install_can_use_cuda():
    code = """
import os, torch, tma_transpose as tt
tt.install()
if not os.fork():
    print(torch.ones(3, device="cuda").sum().item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code) == "3.0"
