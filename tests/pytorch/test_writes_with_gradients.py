"""A kernel writes into an input that has a gradient, or gains one. That input then has eager's history."""

import gc
import weakref

import pytest
import torch
from functions import check_function, random_function
from support import T, agrees_with_eager
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tma_transpose as tt


def old_and_new(a, b):
    before = a * 2
    a += b.T
    return before * a, before


def both(a, b):
    a.add_(1).relu_()
    b.mul_(2).add_(a.detach().T)


def through_a_view(a, b):
    row = a[3]
    a[2:, ::2] = b[:-2, 1::2] * 3
    return row, a.T


def no_elements(a, b):
    result = T(a + b)
    a[:0] = b[:0] * 2
    return result


WRITES = {
    "a residual": lambda a, b: a.add_(b.T).relu_(),
    "a saved result": lambda a, b: a.add_(b.T).sigmoid_(),
    "a saved temporary": lambda a, b: a.add_(b.T.sin() * 2),
    "a copy": lambda a, b: a.copy_(b.T * 2),
    "a product": lambda a, b: a.mul_(b.T),
    "an activation": lambda a, b: F.silu(a.add_(b.T), inplace=True),
    "and a result": lambda a, b: T(a.add_(b) * b),
    "the old value and the new": old_and_new,
    "no elements": no_elements,
    "both": both,
    "through a view": through_a_view,
}
TARGETS = {
    "computed": lambda x: x[:24] * 1,
    "with no gradient": lambda x: x[:24].detach().clone(),
    "a whole view": lambda x: (x[:24] * 1).T,
    "a part of a tensor": lambda x: (x * 1)[4:28],
}


def leaves_on(device):
    return [torch.randn(rows, 24, dtype=torch.float64, device=device, requires_grad=True) for rows in (32, 24)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WRITES)
def test_it_has_eagers_values_and_gradients(name, target, device, launches):
    def program(wrap):
        leaves, seen = leaves_on(device), []
        a, b = TARGETS[target](leaves[0]), leaves[1] * 1
        result = wrap(WRITES[name], strict=is_fused)(a, b)
        results = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
        whole = a if a._base is None else a._base
        if a.requires_grad:
            _ = a.grad_fn  # or torch 2.11 crashes, in eager too, on a view whose base was written
            a.register_hook(seen.append)
        forward.append(len(launches))
        loss = sum((x * torch.randn(x.shape, dtype=x.dtype, device=device)).sum() for x in (*results, whole, a, b))
        first = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
        again = torch.autograd.grad(loss.square(), leaves, create_graph=True, allow_unused=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in again if x is not None), leaves, allow_unused=True)
        return results, whole, b, [x is a for x in results], first, second, seen

    forward, is_fused = [], target in ("computed", "with no gradient")
    agrees_with_eager(program, launches)
    if is_fused:
        assert forward[1] in (1, 2)
    elif name != "no elements":  # which by itself is no work, so that `strict` takes it
        x, b = leaves_on(device)
        with pytest.raises(tt.Unsupported, match="is a view and has a gradient"):
            tt.fuse(WRITES[name], strict=True)(TARGETS[target](x), b * 1)


def test_a_residual_block_is_one_kernel_each_way(device, launches):
    def program(wrap):
        layer, x = torch.nn.Linear(24, 24, device=device), torch.randn(24, 24, device=device, requires_grad=True)
        return torch.autograd.grad(wrap(lambda x: layer(x).add_(x.mT).relu_())(x), [x, layer.weight], x.detach())

    assert agrees_with_eager(program, launches) == 2


def test_a_write_that_is_left_to_pytorch_leaves_the_chain_after_it_whole(device, launches):
    def block(layer, x):
        hidden = layer(x)  # of three dimensions, and so a view
        hidden += x
        gated = hidden * torch.sigmoid(hidden * 1.7)
        return T((gated * 2 + x).tanh() * 3 - 1)

    def program(wrap):
        layer, x = torch.nn.Linear(24, 24, device=device), torch.randn(2, 24, 24, device=device, requires_grad=True)
        return torch.autograd.grad(wrap(block)(layer, x), [x, layer.weight], x.detach())

    assert agrees_with_eager(program, launches, atol=1e-4, rtol=1e-4) == 2


def unless_modified(packed):
    x, version = packed
    assert x._version == version
    return x


@pytest.mark.parametrize(
    "hooks",
    [
        pytest.param((lambda x: (x.detach(), x._version), unless_modified), id="checks the version"),
        pytest.param((lambda x: x.reshape(-1), lambda flat: flat.view(24, 24)), id="keeps a view"),
    ],
)
def test_saved_tensor_hooks_get_an_input_after_its_write(hooks, device, launches):
    def program(wrap):
        x, b = leaves_on(device)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            result = wrap(lambda a, b: a.add_(b.T).sin(), strict=True)(x[:24] * 1, b)
        return torch.autograd.grad(result.sum(), [x, b], create_graph=True)

    assert agrees_with_eager(program, launches)


@pytest.mark.parametrize("error", [tt.Unsupported, ValueError])
def test_a_hook_that_raises_leaves_one_write(error, device, launches):
    def pack(_):
        raise error("from the hook")

    (x, b), fused = leaves_on(device), tt.fuse(lambda a, b: a.add_(b.T).sin(), strict=True)
    with pytest.raises(error, match="from the hook"), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        fused(a := x[:24] * 1, b)
    assert len(launches) == 1
    torch.testing.assert_close(a, x[:24] + b.T)


def test_a_tensor_that_a_hook_has_refused_raises_in_the_backward_pass(device, launches):
    (x, b), hooks = leaves_on(device), torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda x: x)
    with pytest.raises(ZeroDivisionError), hooks:
        tt.fuse(WRITES["a residual"], strict=True)(a := x[:24] * 1, b)
    with pytest.raises(RuntimeError, match="saved-tensor hook raised"):
        a.sum().backward()
    assert launches


def test_a_write_of_no_elements_may_not_go_into_a_tensor_of_inference_mode(device, launches):
    def function(a, b):
        result = T(b * 2)
        a[24:] = 0
        return result

    with torch.inference_mode():
        a = torch.ones(24, 24, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        tt.fuse(function)(a, a.clone())
    assert len(launches) == 1


def test_a_write_of_no_elements_keeps_its_place(device, launches):
    def function(a, b):
        a[:0] += b.T[:0]
        return a.sum(), T(b * 2)

    def program(wrap):
        x, b = leaves_on(device)
        return torch.autograd.grad(wrap(function)(x[:24].detach(), b)[0], b)

    assert agrees_with_eager(program, launches)


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("saves_inside", [False, True])
def test_a_write_of_no_elements_counts_against_a_saved_tensor(saves_inside, has_gradient, device, launches):
    def function(a, b):
        result = T(a * b if saves_inside else a + b)
        with torch.set_grad_enabled(has_gradient):
            a[:0] = b[:0] * 2
        return result

    x, b = leaves_on(device)
    earlier = (a := x[:24] * 1) * b
    result = tt.fuse(function)(a, b)
    assert launches
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (result if saves_inside else earlier).sum().backward()


def test_a_write_that_overlaps_its_operand_reads_the_old_values(device, launches):
    def function(a):
        a[2:200] += a.T[2:200]

    x = torch.randn(300, 300, device=device, requires_grad=True)
    tt.fuse(function, strict=True)(a := x * 1)
    assert torch.equal(a[2:200], (x + x.T)[2:200]) and launches


def with_no_gradient(x):
    with torch.no_grad():
        return x[:24]


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(lambda x: x[:24].detach().requires_grad_(), id="a leaf"),
        pytest.param(lambda x: x.detach()[:24].requires_grad_(), id="a leaf that is a view"),
        pytest.param(lambda x: x[:24], id="a view of a leaf"),
        pytest.param(lambda x: (x * 1).split(24)[0], id="one of several views"),
        pytest.param(with_no_gradient, id="a view with no gradient"),
    ],
)
def test_what_autograd_protects_raises_and_keeps_its_values(target, device, launches):
    (x, b), fused = leaves_on(device), tt.fuse(WRITES["a copy"])
    fused(x[:24] * 1, b)
    assert len(launches) == 1
    before = (a := target(x)).detach().clone()
    with pytest.raises(RuntimeError, match=r"in-place|inplace"):
        fused(a, b)
    assert torch.equal(a, before) and len(launches) == 1


@pytest.mark.parametrize("target", ["computed", "with no gradient"])
def test_a_saved_result_is_guarded_and_let_go(target, device, launches):
    x, b = leaves_on(device)
    tt.fuse(WRITES["a residual"], strict=True)(a := TARGETS[target](x), b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        a.mul_(2).sum().backward()
    tt.fuse(WRITES["a residual"], strict=True)(a := TARGETS[target](x), b)
    memory = weakref.ref(a.untyped_storage())
    del a
    gc.collect()
    assert memory() is None and len(launches) == 2


@pytest.mark.parametrize("rows", [8, 0])
@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("written", ["the view", "its base", "its sibling"])
def test_a_hook_on_a_view_sees_what_read_it_before_the_write(written, has_gradient, rows, device, launches):
    def function(view, target, b):
        result = T(view * 2)
        with torch.set_grad_enabled(has_gradient):
            target[:rows].add_(b.T[:rows])
        return result

    def program(wrap):
        x, b = leaves_on(device)
        (view := (whole := x * 1)[8:]).register_hook(lambda gradient: gradient * 10)
        target = {"the view": view, "its base": whole, "its sibling": whole[:8]}[written]
        return torch.autograd.grad(wrap(function)(view, target, b).sum() + whole.sum(), [x, b], allow_unused=True)

    assert agrees_with_eager(program, launches)


@pytest.mark.parametrize("start", [lambda a: a, lambda a: a * 2], ids=["an input", "a result"])
def test_a_part_of_what_is_written_later_may_be_returned(start, device, launches):
    def function(a, b):
        part, _ = (whole := start(a)).chunk(2)
        whole.add_(b.T)
        return part, T(b * 2)

    def program(wrap):
        x, b = leaves_on(device)
        return [one.detach() for one in wrap(function)(x[:24] * 1, b)]

    assert agrees_with_eager(program, launches)


def test_a_checkpoint_lets_go_of_what_it_has_written_again(device, launches):
    memories, fused = [], tt.fuse(WRITES["a residual"], strict=True)

    def block(x, b):
        memories.append(weakref.ref((a := x[:24] * 1).untyped_storage()))
        return fused(a, b)

    checkpoint(block, *leaves_on(device), use_reentrant=False).sum().backward()
    gc.collect()
    assert [memory() for memory in memories] == [None, None] and launches


def test_a_checkpoint_writes_as_often_as_in_eager(device, launches):
    def program(wrap):
        (x, b), total = leaves_on(device), torch.ones(24, 24, dtype=torch.float64, device=device)
        run = wrap(lambda x, b: T(x * 2) + total.mul_(b.T)[0, 0])
        checkpoint(run, x, b, use_reentrant=False).sum().backward()
        return total, x.grad

    assert agrees_with_eager(program, launches)


@pytest.mark.parametrize("seed", [904532, 904556])
def test_a_view_that_is_written_read_and_returned_is_fused(seed, device, launches):
    check_function(random_function(seed), device)
    assert launches
