"""A fused function runs once and to its end, and what it keeps is what eager would have kept."""

import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import FP8, T, assert_identical
from torch import nn
from torch.utils.checkpoint import checkpoint

import tma_transpose as tt

quietly = pytest.mark.filterwarnings("ignore:.*runs eagerly")


def leaf(device, *shape):
    return torch.randn(shape or (24, 40), dtype=torch.float64, device=device, requires_grad=True)


def with_gradient(function, x):
    return (result := function(x)), *torch.autograd.grad(result.square().sum(), x)


class Rotary(nn.Module):
    table = None

    def forward(self, x, last=T):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x), device=x.device).mul(x.new_full((), 0.1)).cos().unsqueeze_(1)
        return last(x * self.table[: len(x)])


class Rebuilt(nn.Module):
    """The product is refused between its two side effects: `mm` always, and `mul` where it is kept a second time."""

    rows = None

    def __init__(self, device, product=torch.mm):
        super().__init__()
        self.rates, self.product = torch.linspace(0, 1, 40, device=device), product

    def forward(self, x):
        if len(x) != self.rows:
            self.rows = len(x)
            self.table = self.product(torch.arange(len(x), device=x.device).float()[:, None], self.rates[None]).cos()
        return T((x * self.table).sin())


def test_a_cache_that_it_builds_gets_its_values(device, launches):
    module = Rotary()
    module.forward = tt.fuse(module.forward, strict=True)
    for rows, kernels in ((16, 0), (16, 1), (32, 1), (16, 2), (32, 3)):
        x = torch.randn(rows, 64, device=device)
        torch.testing.assert_close(module(x), (plain := Rotary())(x))
        torch.testing.assert_close(module.table[:rows], plain.table)
        assert len(launches) == kernels and type(module.table) is torch.Tensor


def test_a_cache_is_whole_after_a_refusal(device, launches):
    x, fused = torch.randn(16, 64, device=device), tt.fuse(Rotary.forward)
    with pytest.warns(UserWarning, match="`softmax`"):
        for last in (partial(torch.softmax, dim=0), partial(torch.softmax, dim=0), T):
            torch.testing.assert_close(fused(module := Rotary(), x, last), (plain := Rotary())(x, last))
            torch.testing.assert_close(module.table, plain.table)
    assert not launches


@pytest.mark.parametrize(("product", "cause"), [(torch.mm, "`mm`"), (torch.mul, "kept beyond the call")])
def test_a_refusal_between_two_side_effects_skips_neither(product, cause, device, launches):
    fused = tt.fuse(Rebuilt.forward)
    with pytest.warns(UserWarning, match=cause):
        for module in (Rebuilt(device, product), Rebuilt(device, product)):
            for rows in (8, 1, 8, 4, 8, 8):
                x = torch.randn(rows, 40, device=device)
                torch.testing.assert_close(fused(module, x), Rebuilt(device, product)(x))
    assert len(launches) == 2


def test_nor_does_explain():
    x, module = torch.randn(8, 40), Rebuilt("cpu")
    assert "`mm`" in tt.explain(module, [x]).reason
    assert torch.equal(module(x), Rebuilt("cpu")(x))


ENDINGS = {
    "fused": (T, False),
    "refused on the way": (lambda y: y.cumsum(0), True),
    "refused for its result": (lambda y: SimpleNamespace(y=y), True),
    "refused for its backward pass": (lambda y: T(y // (y + 9)), True),
}


@quietly
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.parametrize("where", ["emulated", "fresh_frontends"])
def test_it_runs_once_and_to_its_end(where, name, strict, request, launches):
    def function(x):
        log.append("start")
        result = ending(x.sin())
        log.append("end")
        return result

    request.getfixturevalue(where)
    (ending, is_refused), fused, x = ENDINGS[name], tt.fuse(function, strict=strict), leaf("cpu")
    for _ in range(2):
        log, expected = [], ending(x.sin())
        with pytest.raises(tt.Unsupported) if strict and is_refused else nullcontext():
            found = fused(x)
            torch.testing.assert_close(getattr(found, "y", found), getattr(expected, "y", expected))
        assert log == ["start", "end"]
    assert len(launches) == 2 * (where == "emulated" and not is_refused)


def with_views(x):
    y = x * 2
    row, low, high = y[0], y[:12], y[12:]
    _, same = torch.broadcast_tensors(x.cos(), x)
    y.unsqueeze_(0).mul_(low.detach().sum())
    return y + row + high[0] + same


def in_inference_mode(x):
    y = x.exp()
    with torch.inference_mode():
        total = y.sum().item()
    return y * total


def with_another_default_dtype(x):
    third = torch.ones(40, device=x.device) / 3
    torch.set_default_dtype(torch.bfloat16)
    try:
        return x.cumsum(0) * third
    finally:
        torch.set_default_dtype(torch.float32)


def with_hooks_that_hold_the_tensor(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        y = x.sin()
        return y.sin().cumsum(0) * y


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 2).cumsum(0))
    backward = staticmethod(lambda ctx, gradient: -gradient)


HALF_WAY = {
    "views": with_views,
    "inference mode": in_inference_mode,
    "default dtype": with_another_default_dtype,
    "hooks": with_hooks_that_hold_the_tensor,
    "a custom function of an input": Reversed.apply,
    "a custom function of a temporary": lambda x: Reversed.apply(x.sin()),
    "vmap of an input": torch.vmap(torch.sum),
    "vmap of a temporary": lambda x: torch.vmap(torch.sin)(x * 2),
    "a gradient by torch.func": lambda x: torch.func.grad(lambda y: y.sin().sum())(x * 2),
    "a checkpoint": lambda x: checkpoint(lambda y: y.sin().cumsum(0).sin(), x.sin(), use_reentrant=False),
    "a checkpoint of an input": lambda x: x.sin() * checkpoint(lambda y: y.cumsum(0).sin(), x, use_reentrant=False),
}


@quietly
@pytest.mark.parametrize("name", HALF_WAY)
def test_it_goes_on_with_eagers_tensors_and_graph(name, device, launches):
    fused = tt.fuse(function := HALF_WAY[name])
    for x in (leaf(device), leaf(device)):
        torch.testing.assert_close(with_gradient(fused, x), with_gradient(function, x))
    assert not launches


@quietly
def test_a_number_that_changes_is_eagers_before_a_refusal(device, launches):
    fused, x = tt.fuse(lambda x, k: (x / k).sort().values), torch.randn(24, 40, device=device)
    for k in (3, 7, 11, 13):
        assert_identical(fused(x, k), fused.fn(x, k))
    assert not launches


@quietly
def test_cast_transpose_saturates_and_raises_its_amax_before_a_refusal(device):
    def function(x, cell):
        return *tt.cast_transpose(x, FP8, amax=cell), x.to(FP8), cell.sum()

    x, cells = torch.randn(48, 64, device=device) * 1000, torch.zeros(2, 1, device=device)
    with pytest.warns(UserWarning, match="`sum`"):
        found = tt.fuse(function)(x, cells[0])
    for one, expected in zip(found, function(x, cells[1]), strict=True):
        assert_identical(one, expected)


@quietly
def test_a_refusal_fills_no_handle_of_another_thread(device, launches):
    @tt.fuse
    def function(x, meanwhile):
        y = x + 1
        return meanwhile(y)

    def in_a_thread(y):
        thread = threading.Thread(target=lambda: found.append(function(other, torch.sum)))
        thread.start()
        thread.join()
        return T(y)

    (x, other), found = torch.randn(2, 24, 40, device=device), []
    for meanwhile in (T, T, in_a_thread, T):
        assert torch.equal(function(x, meanwhile), T(x + 1))
    assert torch.equal(found[0], (other + 1).sum()) and len(launches) == 4


class Lazy(nn.Module):
    table = None

    def __init__(self, device):
        super().__init__()
        self.angles = torch.arange(960.0, dtype=torch.float64, device=device).view(24, 40)

    def forward(self, x):
        if self.table is None:
            self.table = self.angles.cos()
        return T((x * self.table).sin())


@quietly
@pytest.mark.parametrize("kind", [Lazy, Rebuilt])
def test_a_cache_may_be_built_in_a_checkpoint(kind, device, launches):
    def twice(module):
        return partial(checkpoint, lambda x: module(module(x).T), use_reentrant=False)

    fused, x = tt.fuse(kind(device), strict=kind is Lazy), leaf(device)
    for kernels in (3, 6):  # forward, again and backward, for each call that builds nothing
        launches.clear()
        torch.testing.assert_close(with_gradient(twice(fused), x), with_gradient(twice(kind(device)), x))
        assert len(launches) == kernels


@quietly
def test_so_may_a_tensor_be_kept_on_every_call_there(device, launches):
    def function(x):
        kept.append(x > 0)
        return T((x * kept[-1]).sin())

    kept, fused, x = [], tt.fuse(function), leaf(device)
    for _ in range(2):
        found = with_gradient(partial(checkpoint, fused, use_reentrant=False), x)
        torch.testing.assert_close(found, with_gradient(function, x))
    assert all(torch.equal(mask, x > 0) for mask in kept) and not launches


def test_what_a_hook_keeps_is_in_the_graph_of_the_result(device, launches):
    def seen_through(wrap):
        model, kept = nn.Sequential(nn.GELU(), nn.PixelShuffle(2)), []
        model[0].register_forward_hook(lambda module, args, output: kept.append(output))
        run = wrap(model)
        for _ in range(2):
            result = run(x)
            kept[-1].retain_grad()
            result.square().sum().backward()
        return kept, [output.grad for output in kept]

    x = leaf(device, 2, 4, 8, 8)
    with pytest.warns(UserWarning, match="`gelu`.*kept beyond the call"):
        torch.testing.assert_close(seen_through(tt.fuse), seen_through(lambda model: model))
    assert not launches


def test_what_it_keeps_and_returns_is_one_tensor(device, launches):
    kept, x = [], torch.randn(24, 40, device=device)
    whole, row = tt.fuse(lambda x: kept.append(y := T(x)) or (y, y[0]), strict=True)(x)
    row.zero_()
    assert whole is kept[0] and not whole[0].any() and torch.equal(whole[1:], x.T[1:]) and not launches


@quietly
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y.chunk(2)[1]])
def test_a_tensor_that_is_kept_only_after_its_calls_were_traced_says_so(part, device):
    fused, x = tt.fuse(lambda x, keep, last: last(keep(y := part(x + 1)) or y)), torch.randn(48, 64, device=device)
    kept = []
    for keep in (lambda y: None, kept.append):
        fused(x, keep, T)
    fused(-x, lambda y: None, torch.sum)  # nor does it get the values of a later call
    with pytest.raises(RuntimeError, match="kept from inside a fused function"):
        kept[0] * 2


def test_a_cache_outlives_the_functions_own_error(device, launches):
    @tt.fuse(strict=True)
    def function(x, cache, is_valid):
        if not cache:
            cache["table"] = torch.arange(40.0, device=x.device)
        product = x * cache["table"]
        if not is_valid:
            raise KeyError("its own")
        return T(product)

    x = torch.randn(24, 40, device=device)
    for cache in ({}, {}):
        for _ in range(2):
            with pytest.raises(KeyError, match="its own"):
                function(x, cache, False)
        assert torch.equal(function(x, cache, True), function.fn(x, {}, True))
    assert len(launches) == 2
