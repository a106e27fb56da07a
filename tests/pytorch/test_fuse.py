"""`fuse`, against the same function in eager PyTorch."""

import copy
import pickle

import pytest
import torch
from support import assert_identical, run_python
from torch.nn import functional

import tma_transpose as tt

ACTIVATIONS = ["gelu", "silu", "elu", "selu", "softplus", "mish", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"]
FUNCTIONS = {
    "arithmetic": lambda x, y: [2 - x, x / 3, torch.add(x, y, alpha=2), x**2, x.abs() ** 1.5, x.lerp(y, 0.25)],
    "comparisons": lambda x, y: [x > y, (x <= 0.5) & (y != 0), ~(x < 0), x.isnan()],
    "choices": lambda x, y: [torch.where(x > 0, x, y), x.clamp(-1, 0.5), x.masked_fill(y < 0, 2), x.maximum(y)],
    "casts": lambda x, y: [x.half() + y, (x * 9).to(torch.int32), x.double(), x.bool()],
    "activations": lambda x, y: [getattr(functional, name)(x) for name in ACTIVATIONS],
    "tanh gelu": lambda x, y: [functional.gelu(x, approximate="tanh")],
}
LAYOUTS = {
    "inferred strides": lambda x, b: x.T + 1,
    "bias": lambda x, b: (x + b).T.contiguous(),
    "both orders": lambda x, b: {"same": (y := x * b), "other": y.T.contiguous(), "view": y.T},
    "heads": lambda x, b: x.view(2, -1, 4, 16).permute(0, 2, 3, 1).reshape(8, 16, -1),
    "channels last": lambda x, b: x.view(2, -1, 8, 8).relu().contiguous(memory_format=torch.channels_last),
    "chunks": lambda x, b: torch.sub(*x.chunk(2, -1)).T.contiguous(),
    "uneven splits": lambda x, b: [(part + b).T.contiguous() for part in x.split([3, 20, 20, len(x) - 43])[1:3]],
    "an offset copy": lambda x, b: x[1:-2, 3:].T.contiguous(),
    "steps": lambda x, b: (x[::2, -31::3] * b.narrow(0, 5, 11)).T.contiguous(),
    "selected": lambda x, b: (x.view(2, -1, 64).unbind()[1] * x[-1] + b[7]).T.contiguous(),
    "a slice of a sum": lambda x, b: (x + b)[:, 8:24].T.contiguous(),
    "a slice of joined axes": lambda x, b: x.T.reshape(-1)[len(x) : 9 * len(x)] + 1,
    "slices as results": lambda x, b: [*(x + b).T.contiguous().chunk(2), x[3:, 1]],
    "expanded": lambda x, b: (x[None].expand(3, -1, -1) * b).mT.contiguous(),
}


def assert_like_eager(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_stride=True)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=["f32", "bf16"])
def test_pointwise_ops(name, dtype, tolerance, device, launches):
    def function(x, y):
        return [result.T.contiguous() for result in FUNCTIONS[name](x, y)]

    inputs = (torch.randn(2, 48, 64, device=device) * 8).round().div(8).to(dtype)
    assert_like_eager(tt.fuse(function, strict=True)(*inputs), function(*inputs), tolerance)
    assert len(launches) == 1


@pytest.mark.parametrize("name", LAYOUTS)
def test_views_and_strides_follow_eager_as_shapes_change(name, device, launches):
    fused = tt.fuse(LAYOUTS[name], strict=True)
    for rows in (48, 80, 48):
        x, bias = torch.randn(rows + 1, 64, device=device)[1:], torch.randn(64, device=device)
        assert_like_eager(fused(x, bias), LAYOUTS[name](x, bias))
    assert len(launches) == 3


def test_python_scalars_and_closures_never_go_stale(device, launches):
    state = {}

    @tt.fuse(strict=True)
    def scaled(x, factor):
        return (x.T * factor).contiguous() * state["weight"]

    x = torch.randn(48, 64, device=device)
    for factor in (2, 0.5, -0.0, 0.0):
        state["weight"] = torch.randn(48, device=device)
        assert_identical(scaled(x, factor=factor), (x.T * factor).contiguous() * state["weight"])
    assert len(launches) == 4 and len({plan.kernel for plan in launches}) == 1


@pytest.mark.filterwarnings("error")
def test_cpu_tensors_run_eagerly_and_quietly(launches, fresh_frontends):
    x = torch.randn(5, 7)
    assert torch.equal(tt.fuse(lambda x: -x.T.contiguous(), strict=True)(x), -x.T) and not launches


def test_params_reach_the_kernel(device, launches):
    params, x = tt.TransposeParams(is_output_smem_transpose=True, tile_size1=32), torch.randn(48, 64, device=device)
    assert torch.equal(tt.fuse(lambda x: -x.T.contiguous(), params)(x), -x.T)
    assert params.given().items() <= launches[0].params.given().items()


@torch.library.custom_op("tests::gelu", mutates_args=())
def other_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x)


other_gelu.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (other_gelu, torch.float32, "`gelu` at"),
        (lambda x: x**x, torch.int32, None),
        (lambda x: x.to(torch.float8_e8m0fnu), torch.float32, None),
        (lambda x: x.floor() + x.round(), torch.int32, None),
        (torch.no_grad()(lambda x: -x), torch.float32, None),
        (lambda x: tt.transpose(x, pad=True), torch.float32, None),
        (lambda x: tt.cast_transpose(x, torch.float8_e4m3fn, 2.0)[0], torch.float32, None),
    ],
)
def test_explain_compiles_or_says_why_not(function, dtype, reason):
    found = tt.explain(lambda x: function(x).T.contiguous(), [torch.empty(48, 62, dtype=dtype, device="meta")])
    assert found.reason is None and bool(found.left_to_pytorch) == bool(reason)
    assert not reason or any(reason in cause for cause in found.left_to_pytorch)


def test_packed_numbers_are_not_computed_with():
    x = torch.empty(48, 62, dtype=torch.float4_e2m1fn_x2, device="meta")
    cause = tt.explain(lambda x: x.float().T.contiguous(), [x]).left_to_pytorch[-1]
    assert "can only be copied" in cause or "packs two fp4 values" in cause  # the newest torch says it first


def test_a_default_device_changes_nothing(device, launches):
    with torch.device(device):
        x = torch.randn(48, 64)
        assert torch.equal(tt.fuse(lambda x: tt.transpose(x) * 2, strict=True)(x), x.T * 2) and len(launches) == 1


@tt.fuse
def negated(x):
    return -x.T.contiguous()


def test_it_can_be_copied_and_pickled():
    assert pickle.loads(pickle.dumps(negated)) is negated
    assert copy.deepcopy(tt.fuse(torch.neg, strict=True)).fn is torch.neg


def test_the_package_may_be_found_through_a_dot_on_the_path():
    code = """
import sys; sys.path.insert(0, ".")
import torch, tma_transpose as tt
from tma_transpose.perf.operations import OPERATIONS
print(tt.explain(OPERATIONS["quantize_1x128"].in_ours, [torch.empty(256, 256, device="meta")]).kernel_name)
"""
    assert run_python(code) == "tma_transpose_quantize"
