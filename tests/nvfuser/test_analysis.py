"""Which fusions are ours, and the layouts that their outputs get."""

import pytest
import torch
from definitions import P, define, dense, nv_dtype, ops
from support import assert_identical, meta

import tma_transpose as tt
from tma_transpose.errors import InputMismatch
from tma_transpose.nvfuser.native import nv
from tma_transpose.targets import analyze_target

FLOAT = nv_dtype(torch.float32)


def T(x):
    return ops.permute(x, [1, 0])


# Each has a real transpose in it, and leaves a layout to nvFuser.
INFERRED = {
    "x.T + y": (lambda x, y: ops.add(T(x), y), [(64, 1)]),
    "x.T + x": (lambda x, y: ops.add(T(x), x), [(64, 1)]),
    "one of each": (lambda x, y: [ops.neg(T(x)), P(ops.abs(y))], [(1, 64), (64, 1)]),
    "column-major asked": (lambda x, y: ops.stride_order(ops.add(x, y), [0, 1]), [(1, 64)]),
}
DECLINED = {
    "reduction": lambda x: P(ops.add(x, ops.broadcast(ops.sum(x, [1]), [False, True]))),
    "random numbers": lambda x: P(ops.add(x, ops.uniform(0.0, 1.0, [64, 64], dtype=FLOAT))),
    "has gaps": lambda x: ops.slice(P(x), [0, 0], [32, 32]),
    "empty": lambda x: P(ops.slice(x, [8, 0], [8, 32])),
    "crops all": lambda x: P(ops.pad(x, [-64, 32])),
    "differ in size": lambda x: [P(x), P(ops.pad(x, [0, 8]))],
    "no transposed output": lambda x: ops.max(ops.abs(x), [0, 1]),
    "is a view": lambda x: [P(x), T(x)],
    "not a transpose": lambda x: ops.neg(T(x)),
    "neither pointwise nor a rearrangement": lambda x: P(ops.cumsum(x, 0)),
}


@pytest.mark.parametrize("name", INFERRED)
def test_layouts_are_inferred(name):
    body, strides = INFERRED[name]
    inputs = [meta(64, 64)] * 2
    assert [r.tensor.strides for r in analyze_target(define(body, *inputs), inputs)[0].results] == strides


@pytest.mark.gpu
@pytest.mark.parametrize("name", INFERRED)
def test_inferred_layouts_are_stock_nvfusers(name, flag, launches):
    inputs = list(torch.randn(2, 64, 64, device="cuda"))
    ours, stock = flag(define(INFERRED[name][0], *inputs), *inputs), define(INFERRED[name][0], *inputs).execute(inputs)
    assert len(launches) == 1
    for pair in zip(ours, stock, strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize("reason", DECLINED)
def test_refusals_say_why(reason):
    fd = define(DECLINED[reason], x := meta(64, 64))
    assert reason in tt.explain(fd, [x]).reason
    with pytest.raises(tt.Unsupported, match=reason):
        tt.schedule(fd, [x])


def test_a_layout_given_only_by_strides(device):
    x = torch.randn(96, 80, device=device).T
    with nv.FusionDefinition() as fd:
        fd.add_output(dense(ops.neg(fd.define_tensor([-1, -1], True, FLOAT, stride_order=[0, 1]))))
    assert_identical(*tt.schedule(fd, [x])(x), -x.contiguous())


def test_static_sizes_expanded_inputs_and_cpu_scalars(device):
    x, row, scale = torch.randn(96, 80, device=device), torch.randn(80, device=device).expand(96, 80), torch.tensor(3.0)
    with nv.FusionDefinition() as fd:
        a = fd.define_tensor([96, 80], True, FLOAT)
        b = fd.define_tensor([96, 80], [None, True], FLOAT)
        fd.add_output(P(ops.mul(ops.add(a, b), fd.define_tensor([], [], FLOAT, is_cpu=True))))
    kernel = tt.schedule(fd, [x, row, scale])
    assert_identical(*kernel(x, row, scale), ((x + row) * 3).T.contiguous())
    assert_identical(*kernel(x, row, scale + 1), ((x + row) * 4).T.contiguous())


def test_a_reshape_to_sizes_that_are_arguments(device):
    x = torch.randn(6, 32, 48, device=device)
    fd = define(lambda x, rows, columns: P(ops.reshape(x, [rows, columns])), x, 1, 1)
    kernel = tt.schedule(fd, [x, 192, 48])
    for shape in ((192, 48), (96, 96)):
        assert_identical(*kernel(x, *shape), x.view(shape).T.contiguous())


def test_ranks_beyond_a_tensor_maps(device):
    x, dims = torch.randn(2, 3, 16, 2, 3, 2, 32, device=device), (5, 3, 1, 6, 4, 0, 2)
    kernel = tt.schedule(define(lambda x: P(ops.neg(x), dims), x), [x])
    assert "a tensor map takes 1 to 5" in kernel.plan.notes[0]
    assert_identical(*kernel(x), -x.permute(dims).contiguous())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([meta(64, 64)], "takes 2 inputs, and got 1"),
        ([meta(64, 64), meta(64, 32)], "shapes that do not match"),
        ([meta(64, 64), meta(64, 64, dtype=torch.float16)], "declared as float32 with 2 axes, and got float16"),
        ([meta(64, 64), meta(64, 64).T], "declared contiguity"),
        ([meta(64, 64), 2.0], "declared as a tensor"),
        ([meta(64, 64), "x"], "is a str"),
    ],
)
def test_inputs_that_the_fusion_does_not_declare(inputs, message):
    with nv.FusionDefinition() as fd:
        fd.add_output(P(ops.add(*(fd.define_tensor([-1, -1], True, FLOAT) for _ in range(2)))))
    with pytest.raises(InputMismatch, match=message):
        tt.explain(fd, inputs)


def test_the_definition_is_left_unchanged():
    def body(x, y):
        return P(ops.mul(ops.add(x, y), 3.14159265358979))

    inputs = [meta(256, 256)] * 2
    fd = define(body, *inputs)
    before = repr(fd), fd.fusion.print_math()
    assert "3.14159265358979" in tt.explain(fd, inputs).source
    assert (repr(fd), fd.fusion.print_math()) == before and fd.fusion == define(body, *inputs).fusion
