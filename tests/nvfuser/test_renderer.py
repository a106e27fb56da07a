"""Each renderer is the other's oracle, and the flag takes ours where nvFuser's would be wrong."""

from dataclasses import replace

import pytest
import torch
from definitions import P, define, nv_dtype, ops
from samples import differing, operands, report
from support import T, assert_identical, meta, plan_of

import tma_transpose as tt
from tma_transpose.ir.operations import OPERATIONS
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.nvfuser import edits, opcodes
from tma_transpose.nvfuser.renderer import FLAG_RENDERER
from tma_transpose.planning.gpu import H100
from tma_transpose.runtime.binaries import binary_of
from tma_transpose.runtime.call import Call
from tma_transpose.targets import analyze_target

FRONTEND_NAMES = {"max": "maximum", "min": "minimum", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
INTEGER_OPS = ("gcd", "lshift", "rshift", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
FUSED_OPS = [name for name in opcodes.CODES if hasattr(ops, FRONTEND_NAMES.get(name, name)) and name != "cast"]


def dtype_for(name):
    if name.startswith("logical"):
        return torch.bool
    return torch.int32 if name in INTEGER_OPS else torch.complex64 if name in ("real", "imag") else torch.float32


def applying(name):
    def body(x, y):
        rest = {"clamp": [-1.5, 2.5], "threshold": [0.5, 7.0], "lerp": [y, 0.25]}.get(name, [y])
        arguments = [ops.gt(x, y), x, y] if name == "where" else [x, *rest][: OPERATIONS[name].arity]
        return P(getattr(ops, FRONTEND_NAMES.get(name, name))(*arguments))

    return body


@pytest.mark.parametrize("name", FUSED_OPS)
def test_each_of_nvfusers_numbers_names_the_operation_that_we_think(name):
    inputs = [meta(64, 64, dtype=dtype_for(name)) for _ in range(2)]
    fd = define(applying(name), *inputs)
    assert name in {step.op for step in plan_of(fd, inputs).problem.program.steps}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED_OPS)
def test_both_renderers_agree_on_each_operation(name, launches):
    inputs = [x.cuda()[24:] for x in operands(dtype_for(name), 2)]  # the rows of ordinary values
    inputs = [x.abs() % 31 for x in inputs] if "shift" in name else inputs
    analysis, arguments = analyze_target(define(applying(name), *inputs), inputs)
    (ours,), (theirs,) = (
        Call(analysis, inputs[0].device, renderer=r)(arguments) for r in (OWN_RENDERER, FLAG_RENDERER)
    )
    assert not report(name, differing(ours, theirs, 4, float(name == "lerp") * 16), ours, theirs, [x.T for x in inputs])
    assert launches.names == [
        "tma_transpose_tiles",
        "tma_transpose_tiles" if "shift" in name else "tma_transpose_nvfuser",
    ]


E8M0 = torch.float8_e8m0fnu
# The inputs' dtype, the fusion, eager's function, and whose kernel the flag runs.
ONCE_WRONG = {
    "abs": (torch.float32, lambda x, y: ops.reciprocal(ops.abs(x)), lambda x, y: 1 / x.abs(), "nvfuser"),
    "abs of doubles": (torch.float64, lambda x, y: ops.abs(x), lambda x, y: x.abs(), "nvfuser"),
    "relu": (torch.int32, lambda x, y: ops.relu(x), lambda x, y: x.relu(), "tiles"),
    "overflow": (torch.int32, lambda x, y: ops.lt(ops.add(x, y), x), lambda x, y: x + y < x, "tiles"),
    "to bool": (torch.complex64, lambda x, y: ops.cast(x, nv_dtype(torch.bool)), lambda x, y: x.bool(), "tiles"),
    "to e8m0": (torch.float32, lambda x, y: ops.cast(x, nv_dtype(E8M0)), lambda x, y: x.to(E8M0), "tiles"),
    "from e8m0": (E8M0, lambda x, y: ops.cast(x, nv_dtype(torch.float32)), lambda x, y: x.float(), "tiles"),
    "int to float": (torch.int32, lambda x, y: ops.truediv(x, y), lambda x, y: x / y, "nvfuser"),
}


@pytest.mark.parametrize("name", ONCE_WRONG)
def test_the_flag_is_right_where_stock_nvfuser_is_not(name, device, flag, launches):
    dtype, body, function, kernel = ONCE_WRONG[name]
    inputs = [x.to(device) for x in operands(dtype, 2)]
    (found,) = flag(define(lambda x, y: P(body(x, y)), *inputs), *inputs)
    assert not differing(found.T, function(*inputs)).any() and launches.names == [f"tma_transpose_{kernel}"]


def test_a_long_fusion_and_a_card_of_sm_120_get_our_kernel():
    def long(x):
        for _ in range(300):
            x = ops.neg(x)
        return P(x)

    x = meta(1024, 1024)
    assert tt.explain(define(long, x), [x]).kernel_name == "tma_transpose_tiles"
    kernel = plan_of(define(P, x), [x]).kernel
    names = [FLAG_RENDERER.render(kernel, replace(H100, capability=c)).name for c in ((10, 0), (12, 0))]
    assert names == ["tma_transpose_nvfuser", "tma_transpose_tiles"]


@pytest.fixture
def broken_edit(monkeypatch, tmp_path):
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path))
    monkeypatch.setattr(edits, "ARENA", "no such line")
    binary_of.cache_clear()


def test_an_edit_that_does_not_match_is_a_fault_not_a_refusal(broken_edit):
    with pytest.raises(tt.KernelFault, match=r"(?s)the edit `planned_arena`.*Please report it with: H100, NVRTC"):
        tt.explain(define(P, x := meta(64, 96)), [x])


@pytest.mark.gpu
def test_the_flag_warns_of_it_and_falls_back(broken_edit, flag, launches):
    x = torch.randn(64, 96, device="cuda")
    with pytest.warns(tt.FaultWarning, match="planned_arena"):
        assert_identical(*flag(define(P, x), x), T(x))
    assert not launches
    with pytest.raises(tt.KernelFault, match="planned_arena"):
        tt.schedule(define(P, x), [x])
