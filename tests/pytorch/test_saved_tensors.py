"""What a fused function saves for its backward pass, and what may happen to that before it runs."""

import gc
import weakref
from functools import partial

import pytest
import torch
from support import FP8, T, agrees_with_eager
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tma_transpose as tt


def leaf(device, *shape):
    return torch.randn(shape or (24, 40), device=device, requires_grad=True)


def swiglu(a, b):
    return F.silu(a) * b


def saved_bytes(result):
    """Of all the memory that its graph holds."""
    storages, pending = {}, [result.grad_fn]
    while pending:
        node = pending.pop()
        own = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for x in (x for x in (*own, *getattr(node, "saved_tensors", ())) if torch.is_tensor(x) and x.dim()):
            storages[x.data_ptr() - x.storage_offset() * x.itemsize] = x.untyped_storage().nbytes()
        pending += (earlier for earlier, _ in node.next_functions if earlier is not None)
    return sum(storages.values())


# With what it holds, in tensors like x.
HELD = {
    "inputs from which it computes the rest": (lambda x, y, bias: T(swiglu(x, y)), 2),
    "a copy of a bias": (lambda x, y, bias: T((x * y + bias).sin()), 2),
    "its result": (lambda x, y, bias: (x + y + bias).relu(), 1),
    "one sum for two inputs": (lambda x, y, bias: T((x + y).sin().sin()), 1),
    "a copy of what it repeats": (lambda x, y, bias: (x + 1).repeat(3, 1).sin(), 1),
    "nothing": (lambda x, y, bias: T(x * 2 + y - bias), 0),
}


@pytest.mark.parametrize("name", HELD)
def test_it_holds_no_more_than_eager(name, device, launches):
    (function, tensors), inputs = HELD[name], (leaf(device, 64, 64), leaf(device, 64, 64), leaf(device, 64))
    held = saved_bytes(tt.fuse(function, strict=True)(*inputs))
    assert round(held / inputs[0].nbytes) == tensors and held <= saved_bytes(function(*inputs)) and len(launches) == 1


@pytest.mark.parametrize("name", list(HELD)[2:])
@pytest.mark.parametrize("write", [lambda x: x.add_(9), lambda x: x.data.add_(9)], ids=["noticed", "unnoticed"])
def test_an_input_that_eager_does_not_save_may_change(name, write, device, launches):
    def program(wrap):
        leaves = leaf(device), leaf(device), leaf(device, 40)
        result = wrap(HELD[name][0])(*(inputs := [x * 1 for x in leaves]))
        list(map(write, inputs))
        return torch.autograd.grad(result.square().sum(), leaves, allow_unused=True)

    assert agrees_with_eager(program, launches) == 2


def test_so_may_statistics_and_a_bias_that_an_optimizer_steps(device, launches):
    def program(wrap):
        norm, x, bias = nn.BatchNorm1d(40, device=device), leaf(device), leaf(device, 40)
        result = wrap(lambda x: T((x * x - norm.running_mean + bias).relu()))(x)
        norm(x.detach() + 9)
        bias.grad = torch.ones_like(bias)
        torch.optim.Adam([bias], lr=1, fused=True).step()
        return torch.autograd.grad(result.sum(), x)

    assert agrees_with_eager(program, launches) == 2


def test_a_residual_may_be_added_in_place(device, launches):
    def program(wrap):
        x = (start := leaf(device)) * 1
        x += wrap(torch.relu, strict=True)(x)
        return torch.autograd.grad(x.sum(), start)

    assert agrees_with_eager(program, launches) == 2


@pytest.mark.parametrize("place", range(3))
def test_a_write_into_what_eager_saves_raises(place, device, launches):
    x, y = leaf(device) * 1, leaf(device) * 1
    result = tt.fuse(lambda x, y: (x[:, :20] * y[:, 20:]).tanh(), strict=True)(x, y)
    (x, y, result)[place].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    assert len(launches) == 1


UNPACKED = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": lambda x: T(x).T,
    "off its alignment": lambda x: F.pad(x, (1, 2))[:, 1:-2],
    "rounded": lambda x: x.bfloat16().float(),
}


@pytest.mark.parametrize("name", UNPACKED)
def test_hooks_get_eagers_tensors_and_may_return_others(name, device, launches):
    def function(x, weight):
        gate, up = x.chunk(2, -1)
        unused = up.sin()
        return T(swiglu(gate * weight, up @ up.T @ up)), unused.detach()

    def program(wrap):
        inputs, seen = (leaf(device), leaf(device, 24, 20)), []
        with saved_tensors_hooks(lambda x: seen.append(x.detach()) or x.detach(), UNPACKED[name]):
            result, _ = wrap(function)(*inputs)
        return seen, torch.autograd.grad(result.sum(), inputs)

    assert agrees_with_eager(program, launches, rtol=1e-2 if name == "rounded" else 1e-4, atol=1e-4) == 5


def test_offloaded_activations_give_eagers_gradient(device, launches):
    class Layer(nn.Module):
        def forward(self, x):
            return self.activation(*x.chunk(2, -1))

    def program(wrap):
        (layer := Layer()).activation = wrap(swiglu, strict=True)
        return torch.autograd.grad(offload_wrapper(layer)(x := leaf(device, 128, 256)).sum(), x)

    assert agrees_with_eager(program, launches) == 2


RELEASED = {
    "emptied": lambda p: setattr(p, "data", p.new_empty(0)),
    "shortened": lambda p: setattr(p, "data", p.new_ones(3, 5)),
    "freed": lambda p: p.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.parametrize("function", [lambda x, p: T(x * p), lambda x, p: T((x * p).sin())])
def test_a_parameter_that_was_released_raises_and_no_kernel_reads_it(name, function, device, launches):
    x, parameter = leaf(device), nn.Parameter(torch.randn(25, 40, device=device)[1:])
    result = tt.fuse(function, strict=True)(x, parameter)
    RELEASED[name](parameter)
    with pytest.raises(RuntimeError, match=r"size|has come back as|has been freed"):
        torch.autograd.grad(result.sum(), x)
    assert len(launches) == 1 and x.sum().isfinite()


@pytest.mark.gpu
def test_a_tensor_that_comes_back_on_another_device_raises_as_in_eager(launches):
    with saved_tensors_hooks(torch.Tensor.cpu, lambda x: x):
        result = tt.fuse(lambda x, y: T(x * y), strict=True)(leaf("cuda"), leaf("cuda"))
    with pytest.raises(RuntimeError, match="same device"):
        result.sum().backward()
    assert len(launches) == 1


@pytest.mark.parametrize(
    "call", [tt.transpose, partial(tt.cast_transpose, dtype=FP8), partial(tt.quantize, block="row")]
)
def test_no_call_launches_on_memory_that_was_freed(call, device, launches):
    call(x := torch.randn(33, 48, device=device)[1:])
    launches.clear()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        call(x)
    assert not launches


def test_nor_does_an_op_launch_on_a_tensor_that_does_not_fit(device, launches):
    x, ops = torch.randn(32, 48, device=device), torch.ops.tma_transpose
    outs = torch.empty_like(x), torch.empty_like(T(x))
    for call in (
        lambda: ops.cast_transpose(x, FP8, x[0, :7], 1.0),
        lambda: ops.cast_transpose_out(x, None, 1.0, x.new_zeros(1, dtype=torch.int8), *outs),
        lambda: ops.cast_transpose_out(x, None, 1.0, None, outs[0], outs[0]),
        lambda: ops.quantize(x, 0.0, None, [x[0].int()], "tensor", "float8_e4m3fn", "both", False, 1, False, "cast"),
        lambda: ops.quantize(x, 0.0, x[0].long(), [], "row", "float8_e4m3fn", "both", False, 1, False, "all"),
    ):
        with pytest.raises(ValueError, match=r"scale|amax|out\[1\]|maxima|offsets"):
            call()
    assert not launches


def test_it_stays_fused_under_selective_checkpointing(device, launches):
    def program(wrap):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor])
        run = wrap(lambda x: T(swiglu(y := x @ x.T, y)))
        result = checkpoint(run, x := leaf(device), use_reentrant=False, context_fn=contexts)
        return result, torch.autograd.grad(result.sum(), x)

    assert agrees_with_eager(program, launches, rtol=1e-4, atol=1e-3) == 3  # forward, again and backward


def test_a_checkpoints_second_pass_changes_state_as_far_as_it_gets(device, launches):
    def program(wrap):
        steps, x = [], leaf(device)

        def function(x):
            steps.append(1)
            y = T((x * 2).relu())
            steps.append(2)
            return y

        checkpoint(wrap(function), x, use_reentrant=False).sum().backward()
        return steps, x.grad

    assert agrees_with_eager(program, launches) == 2


@pytest.mark.parametrize("first", [lambda x: x, lambda x: (x + 1).relu()], ids=["of an input", "of a result"])
def test_a_hook_on_a_view_sees_the_gradient_of_what_reads_it(first, device, launches):
    def function(x):
        view = first(x)[1:].T
        return view, (view * 2).contiguous()

    def program(wrap):
        view, other = wrap(function)(x := leaf(device))
        view.register_hook(lambda gradient: gradient * 3)
        (view.sum() + other.sum()).backward()
        return x.grad

    assert agrees_with_eager(program, launches)


def test_a_view_that_is_taken_with_no_gradient_has_none(device, launches):
    def function(x):
        with torch.no_grad():
            view = x.T
        return view, T(x * 2)

    view, _ = tt.fuse(function)(leaf(device) * 1)
    assert view.grad_fn is None and len(launches) == 1


@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_graph_that_is_dropped_lets_go_of_its_tensors(has_hooks, device, launches):
    fused = tt.fuse(lambda x: (y := (x + 1).tanh(), T(y[1:].sin().sin())), strict=True)
    fused(leaf(device))
    with saved_tensors_hooks(lambda x: x.detach(), lambda x: x) if has_hooks else torch.enable_grad():
        fused(leaf(device))
        gc.disable()
        try:
            references = [weakref.ref(x) for start in [leaf(device)] for x in (start, *fused(start))]
            assert [reference() for reference in references] == [None] * 3 and launches
        finally:
            gc.enable()


def test_a_checkpoint_does_not_repeat_a_write_that_follows_its_last_saved_tensor(device, launches):
    def program(wrap):
        def function(x):
            y = (x - 1).abs()
            average.mul_(0.5).add_(y.detach()[0])
            return T(y - average)

        average, x = torch.ones(40, device=device), torch.randn(24, 40, device=device, requires_grad=True)
        checkpoint(wrap(function), x, use_reentrant=False).sum().backward()
        return average, x.grad

    assert agrees_with_eager(program, launches) >= 3
