"""A fault of ours is loud, a machine that lacks something gets one warning, and PyTorch gives the values."""

from dataclasses import replace

import pytest
import torch
from support import T, meta

import tma_transpose as tt
from tma_transpose.ir import operations
from tma_transpose.kernels import render
from tma_transpose.planning.plan import Buffer
from tma_transpose.runtime import binaries, launch, nvrtc

CALLS = {
    "transpose": lambda x: tt.transpose(x),
    "cast_transpose": lambda x: tt.cast_transpose(x, torch.float32)[1],
    "fuse": lambda x: tt.fuse(lambda x: T(x * 1))(x),
}


@pytest.fixture
def broken_renderer(emulated, monkeypatch, tmp_path):
    """The real NVRTC gets a header that does not compile."""
    (tmp_path / "vectors.cuh").write_text("#error broken on purpose")
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc, "HEADERS", tmp_path)
    monkeypatch.setattr(
        launch, "Launcher", lambda plan, _, renderer: binaries.binary_of(plan.kernel, plan.gpu, renderer)
    )
    binaries.binary_of.cache_clear()


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_that_does_not_compile_warns_with_what_to_report(name, broken_renderer):
    x = torch.randn(32, 48)
    with pytest.warns(
        tt.FaultWarning, match=r"(?s)broken on purpose.*Please report it with: H100, NVRTC 1\d.*Kernel\("
    ):
        assert torch.equal(CALLS[name](x), x.T)


@pytest.mark.parametrize("name", CALLS)
def test_so_does_a_plan_of_our_own_that_a_validator_rejects(name, emulated, monkeypatch):
    monkeypatch.setattr(Buffer, "alignment", 2**20 - 1)
    x = torch.randn(32, 48)
    with pytest.warns(tt.FaultWarning, match=r"(?s)shared buffer.*Please report it with: H100, Problem\("):
        assert torch.equal(CALLS[name](x), x.T)


def test_it_raises_under_strict_in_explain_and_in_these_tests(broken_renderer):
    with pytest.raises(tt.KernelFault):
        tt.fuse(T, strict=True)(torch.randn(32, 48))
    with pytest.raises(tt.KernelFault):
        tt.explain(T, [meta(32, 48)])
    with pytest.raises(tt.FaultWarning):
        tt.transpose(torch.randn(32, 48))


def test_an_operation_with_no_code_for_a_dtype_is_a_refusal(monkeypatch):
    monkeypatch.delitem(operations.OPERATIONS["neg"].cuda, "int")
    found = tt.explain(lambda x: T(-x), [meta(32, 48, dtype=torch.int32)])
    assert any(cause.endswith("`neg` is not defined for int32") for cause in found.left_to_pytorch)


def test_a_machine_with_no_nvrtc_gets_one_warning(emulated, launches, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(nvrtc, "library", nvrtc.library.__wrapped__)
    with pytest.warns(UserWarning, match="NVRTC did not load.*libnvrtc.so.99") as caught:
        for x in (torch.randn(16, 32), torch.randn(48, 32)):
            assert all(torch.equal(call(x), x.T) for call in CALLS.values())
    assert len(caught) == 1 and not launches
    found = tt.explain(T, [meta(512, 512)])
    assert found.params.method == "tma" and found.registers is None and "no NVRTC" in str(found)


@pytest.mark.gpu
def test_a_module_that_the_driver_cannot_load_gets_a_warning(fresh_frontends, launches, monkeypatch):
    monkeypatch.setattr(launch, "binary_of", lambda kernel, gpu, _: binaries.binary_of(kernel, other_family(gpu)))
    x = torch.randn(32, 48, device="cuda")
    with pytest.warns(UserWarning, match="NO_BINARY_FOR_GPU.*Update the driver"):
        assert torch.equal(tt.transpose(x), x.T) and not launches


def other_family(gpu):
    return replace(gpu, capability=(10, 0) if gpu.capability[0] == 9 else (9, 0))


@pytest.mark.gpu
def test_the_driver_runs_the_ptx_that_an_unknown_family_would_get(fresh_frontends, launches, monkeypatch):
    def as_ptx(kernel, gpu, _):
        binary = binaries.binary_of(kernel, replace(gpu, capability=(9, 9)))
        ptx = nvrtc.compile_source(render(kernel, gpu).text, (9, 9)).ptx
        return replace(binary, cubin=ptx.encode() + b"\0")

    monkeypatch.setattr(launch, "binary_of", as_ptx)
    x = torch.randn(320, 480, device="cuda")
    assert torch.equal(tt.transpose(x), x.T) and len(launches) == 1


def test_parameters_that_a_validator_rejects_raise_in_every_call(device):
    params, x = tt.TransposeParams(is_output_smem_transpose=True, tile_size1=1024), torch.ones(1024, 256, device=device)
    for call in (tt.fuse(T, params), lambda x: tt.explain(T, [x], params)):
        with pytest.raises(tt.InvalidParams, match="tile_size1=1024") as raised:
            call(x)
        assert isinstance(raised.value, tt.ValidationError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tt.fuse(T, True), "params must be a TransposeParams"),
        (lambda: tt.explain(T, {"x": torch.ones(2, 2)}), "For keywords, pass a lambda"),
        (lambda: tt.fp8.convert(torch.nn.Linear(16, 16), filter=["head"]), "filter must be a function"),
        (lambda: tt.validators.check_broadcast_interference(tt.explain(T, [torch.ones(8, 8)]).plan), "axis_graph"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
