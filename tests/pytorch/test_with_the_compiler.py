"""Our calls under torch.compile and torch.export."""

import pytest
import torch
from support import FP8, T, assert_identical, require_inductor
from torch import nn
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.pytorch.fusing.recording.trees import leaves


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_fused_forward_is_exported():
    class Module(nn.Module):
        def forward(self, x):
            return T(x.relu())

    module, x = Module(), torch.randn(16, 24)
    module.forward = tt.fuse(module.forward)
    assert torch.equal(torch.export.export(module, (x,)).module()(x), x.relu().T)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_a_compiled_helper_joins_the_kernel(stance, device, launches):
    helper, x = torch.compile(lambda x: T(x.relu()), backend="eager"), torch.randn(32, 48, device=device)
    expected = helper(-x)
    with torch.compiler.set_stance(stance):
        assert torch.equal(tt.fuse(lambda x: helper(-x), strict=True)(x), expected) and len(launches) == 1


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def in_place(x, cell, k):
    y = F.gelu(x)
    y[:, :8].mul_(k)
    return tt.quantize(y.relu_(), (1, 128)).data


CASTS = {
    "quantize": lambda x, cell, k: tt.quantize(swiglu(x), (1, 128)).data_t,
    "cast_transpose": lambda x, cell, k: tt.cast_transpose(swiglu(x) * k, FP8, 2.0),
    "an amax": lambda x, cell, k: tt.cast_transpose(F.gelu(swiglu(x)), FP8, 2.0, amax=cell, pad=True),
    "a length": lambda x, cell, k: tt.quantize(x.view(len(x) // 2, -1) / len(x), (1, 128)).data,
    "in place": in_place,
}


@pytest.mark.parametrize("name", CASTS)
def test_a_fused_cast_stays_one_kernel_with_the_same_bytes(name, device, launches):
    fused, cells = tt.fuse(CASTS[name], strict=True), torch.zeros(2, 1, device=device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *inputs: fused(*inputs), fullgraph=True, backend=backend)
    for rows, k in ((128, 0.5), (256, 0.75), (384, 1.5)):
        launches.clear()
        x = torch.randn(rows, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
        found, expected = (
            leaves(torch.Tensor, f(x, cell, k)) for f, cell in zip((compiled, fused), cells, strict=True)
        )
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
        first, second = ({step.op for step in plan.kernel.program.steps} for plan in launches)
        assert first == second and cells[0] == cells[1]


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_cast_joins_the_steps_after_a_write_into_an_input(has_gradient, device, launches):
    def function(residual, x):
        residual += x
        return tt.quantize(residual * x, (1, 128)).data

    fused, x = tt.fuse(function), torch.randn(128, 256, device=device, requires_grad=has_gradient)
    found = torch.compile(lambda *inputs: fused(*inputs), fullgraph=True, backend="aot_eager")(residual := x * 2, x)
    (plan,) = launches
    assert "mul" in {step.op for step in plan.kernel.program.steps} and torch.equal(residual, x * 2 + x)
    assert_identical(found, tt.quantize(residual * x, (1, 128)).data)


WRITES = {
    "an amax": lambda x, slot: tt.cast_transpose(x, FP8, amax=slot[0, 0]),
    "a fused amax": tt.fuse(lambda x, slot: tt.cast_transpose(x + 1, FP8, amax=slot[0, 0])),
    "a cast": lambda x, slot: tt.cast_transpose(x, x.dtype, 2.0, out=(torch.empty_like(x), slot)),
    "a transpose": lambda x, slot: tt.transpose(x, out=slot),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WRITES)
def test_a_history_that_is_written_and_then_rolled_keeps_its_values(name, device, launches):
    require_inductor(device)

    def step(x, history):
        WRITES[name](x, history[0])
        history.copy_(history.roll(1, 0))

    compiled, histories = torch.compile(step, fullgraph=True), torch.zeros(2, 4, 32, 16, device=device)
    found, expected = (history.clone() for history in histories)
    for x in torch.randn(3, 16, 32, device=device):
        compiled(x, found)
        step(x, expected)
    assert torch.equal(found, expected) and found[1:, 0, 0].all() and len(launches) == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_copy_between_two_writes_keeps_the_first(device, launches):
    require_inductor(device)

    def step(x, amax, out):
        copies = []
        for factor in (1, 9):
            tt.cast_transpose(x * factor, FP8, amax=amax)
            copies += [amax.clone(), tt.transpose(x * factor, out=out).clone()]
        return [*copies, amax + 0, out + 0]

    x = torch.randn(16, 32, device=device)
    found, expected = (f(x, x.new_zeros(()), x.new_zeros(32, 16)) for f in (torch.compile(step, fullgraph=True), step))
    assert all(map(torch.equal, found, expected)) and len(launches) == 8


def cast_into(x, first, second, amax=None):
    return tt.cast_transpose(x, x.dtype, 2.0, amax=amax, out=(first, second))


SHARING = {
    "out has strides": lambda x, room: tt.transpose(x, out=room.as_strided(x.shape, (1, 1))),
    r"out\[1\] has strides": lambda x, room: cast_into(x, room[0], room[1, :1].expand_as(x)),
    r"out\[0\] and out\[1\] overlap": lambda x, room: cast_into(x, room[0], room[0]),
    r"out\[1\] and amax overlap": lambda x, room: cast_into(x, room[0], room[1], room[1, -1, -1]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", SHARING)
def test_targets_that_share_memory_are_refused_while_compiling(message, dynamic, device):
    x, room = torch.randn(16, 16, device=device), torch.zeros(2, 16, 16, device=device)
    with pytest.raises(RuntimeError, match=message):
        torch.compile(SHARING[message], fullgraph=True, dynamic=dynamic, backend="aot_eager")(x, room)
    assert not room.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_targets_may_be_neighbours_or_hold_the_same_values(dynamic, device, launches):
    require_inductor(device)

    def step(x, room, first, second):
        return *cast_into(x, room[0], room[1], room[2, 0, 0]), *cast_into(x + 1, first.copy_(x), second.copy_(x))

    x = torch.randn(16, 16, device=device)
    found, expected = (
        f(x, x.new_zeros(3, 16, 16), torch.zeros_like(x), torch.zeros_like(x))
        for f in (torch.compile(step, fullgraph=True, dynamic=dynamic), step)
    )
    assert all(map(torch.equal, found, expected)) and len(launches) == 4


def test_the_compiler_keeps_the_other_results_and_their_gradients(device, launches):
    def function(x):
        return (hidden := swiglu(x)), tt.quantize(hidden, (1, 128)).scale

    x = torch.randn(128, 256, device=device, requires_grad=True)
    found = torch.compile(lambda x: tt.fuse(function)(x * 2), fullgraph=True, backend="aot_eager")(x)
    assert [plan.problem.program.is_copy for plan in launches] == [False] and not found[1].requires_grad
    torch.testing.assert_close(*((*ys, *torch.autograd.grad(ys[0].sum(), x)) for ys in (found, function(x * 2))))


CALLS = {
    "permute": lambda x: tt.permute(x, (1, 0)),
    "transpose with out": lambda x: tt.transpose(x, out=torch.empty_like(x)),
    "contiguous": lambda x: tt.contiguous(x.T),
    "channels last": lambda x: tt.contiguous(x.view(2, 64, 8, 16), torch.channels_last).flatten(2).reshape(128, 128),
    "cast_transpose": lambda x: tt.cast_transpose(x, FP8, 2.0)[1],
    "with an amax": lambda x: tt.cast_transpose(x, FP8, x.new_ones(1), amax=torch.zeros(1, device=x.device))[1],
    **{f"quantize {b}": lambda x, b=b: tt.quantize(x, b).data_t for b in ("tensor", "row", (1, 128), (128, 128))},
    "fuse": tt.fuse(lambda x: tt.quantize(x * 2, (1, 32)).data),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_compiles_in_both_passes_of_a_custom_function(name, device, launches):
    call = CALLS[name]

    class Layer(torch.autograd.Function):
        # Torch 2.10 takes no callable object from a closure here, whoever made it.
        # With a `to` that does nothing, torch 2.11 gives any such function a gradient of zero.
        forward = staticmethod(lambda ctx, x: CALLS[name](x).to(x.dtype, copy=True))
        backward = staticmethod(lambda ctx, gradient: CALLS[name](gradient).to(gradient.dtype))

    x, gradient = torch.randn(2, 128, 128, dtype=torch.bfloat16, device=device).unbind()
    found = torch.compile(lambda x: Layer.apply(x), fullgraph=True, backend="aot_eager")(x.requires_grad_())
    found.backward(gradient)
    assert len(launches) >= 2
    assert torch.equal(found, call(x.detach()).to(x.dtype)) and torch.equal(x.grad, call(gradient).to(x.dtype))
