"""`cast_transpose`."""

import pytest
import torch
from support import FP8, assert_identical

import tma_transpose as tt


def reference(x, dtype, scale):
    limits = (torch.finfo(dtype).min, torch.finfo(dtype).max) if dtype.itemsize == 1 else (-torch.inf, torch.inf)
    cast = (x.float() * (1 if scale is None else scale)).clamp(*limits).to(dtype)
    return cast, cast.mT.contiguous()


def check(x, dtype, scale, function=tt.cast_transpose):
    for pair in zip(function(x, dtype, scale), reference(x, dtype, scale), strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize(
    "dtype", [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float16], ids=str
)
@pytest.mark.parametrize("scale", [None, 300.0, "cpu", (), (1,), (80, 1), (112,)], ids=str)
def test_both_layouts_come_from_one_kernel(dtype, scale, device, launches):
    if isinstance(scale, tuple | str):
        scale = torch.tensor(0.3) if scale == "cpu" else torch.rand(scale, device=device) * 400
    check(torch.randn(2, 80, 112, device=device).bfloat16(), dtype, scale)
    assert len(launches) == 1


def test_cpu_tensors_go_through_pytorch(launches, fresh_frontends):
    check(torch.randn(5, 7) * 1000, FP8, 2.0)
    assert not launches


def test_opcheck_and_torch_compile(device, launches):
    x, scale = torch.randn(48, 80, device=device), torch.tensor(3.0, device=device)
    torch.library.opcheck(torch.ops.tma_transpose.cast_transpose, (x, torch.float16, scale, 1.0))
    launches.clear()
    backend = "inductor" if device == "cuda" else "aot_eager"
    check(x, FP8, scale, torch.compile(tt.cast_transpose, fullgraph=True, backend=backend))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("x", "dtype", "scale", "message"),
    [
        (torch.zeros(4), FP8, None, "2 or more dimensions"),
        (torch.zeros(4, 6), torch.int8, None, "to torch.int8"),
        (torch.empty(4, 6, dtype=torch.float4_e2m1fn_x2), FP8, None, "got torch.float4_e2m1fn_x2"),
        (torch.zeros(4, 6), torch.float4_e2m1fn_x2, None, "to torch.float4_e2m1fn_x2"),
        (torch.zeros(4, 6), FP8, torch.ones(4), "does not broadcast"),
        (torch.zeros(4, 6), FP8, torch.tensor(2), "floating-point tensor, not torch.int64"),
        (torch.zeros(4, 6), FP8, torch.ones(6, device="meta"), "scale is on meta"),
    ],
)
def test_bad_input_names_its_cause(x, dtype, scale, message):
    with pytest.raises(ValueError, match=message):
        tt.cast_transpose(x, dtype, scale)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_parameter_is_cast_with_no_gradient(backend, device, launches):
    weight = torch.nn.Parameter(torch.randn(48, 80, device=device))
    function = torch.compile(tt.cast_transpose, fullgraph=True, backend=backend) if backend else tt.cast_transpose
    assert not any(result.requires_grad for result in function(weight, FP8)) and len(launches) == 1
