"""A fused function runs once and to its end, and what it keeps or hands out is what eager would have."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import FP8, T, agrees_with_eager, assert_identical
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import tma_transpose as tt


def leaf(device, *shape):
    return torch.randn(shape or (24, 40), dtype=torch.float64, device=device, requires_grad=True)


def with_gradient(function, x):
    return (result := function(x)), *torch.autograd.grad(result.square().sum(), x)


class Rotary(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x), device=x.device).mul(x.new_full((), 0.1)).cos().unsqueeze(1)
        return T(x * self.table[: len(x)])


class Rebuilt(nn.Module):
    """Its product lies between its two side effects."""

    rows = None

    def __init__(self, device, product=torch.mm):
        super().__init__()
        self.rates, self.product = torch.linspace(0, 1, 40, device=device), product

    def forward(self, x):
        if len(x) != self.rows:
            self.rows = len(x)
            self.table = self.product(torch.arange(len(x), device=x.device).float()[:, None], self.rates[None]).cos()
        return T((x * self.table).sin())


@pytest.mark.parametrize("make", [lambda _: Rotary(), Rebuilt, partial(Rebuilt, product=torch.mul)])
def test_a_cache_that_it_builds_gets_its_values(make, device, launches):
    def program(wrap):
        module = make(device)
        module.forward = wrap(module.forward)
        return [(module(torch.randn(rows, 40, device=device)), module.table) for rows in (8, 8, 1, 16, 8)]

    assert agrees_with_eager(program, launches) >= 4


def test_so_does_one_that_explain_builds():
    x, module = torch.randn(8, 40), Rebuilt("cpu")
    assert "`mm`" in tt.explain(module, [x]).left_to_pytorch[0]
    assert torch.equal(module(x), Rebuilt("cpu")(x))


def test_a_cache_that_starts_after_a_warm_up_holds_its_own_values(device, launches):
    def step(x, cache=None):
        keys = T(x * 2)
        if cache is not None:
            keys = torch.cat([*cache, keys], -1) if cache else keys
            cache[:] = [keys]
        return keys

    def program(wrap):
        run, cache = wrap(step, strict=True), []
        return [run(torch.randn(32, 48, device=device), given) for given in (None, cache, cache, None, cache)], cache

    assert agrees_with_eager(program, launches) == 5


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("ending", [T, lambda y: y.cumsum(0), lambda y: T(y // (y + 9)), lambda y: y * y.sum().item()])
@pytest.mark.parametrize("where", ["emulated", "fresh_frontends"])
def test_it_runs_once_and_to_its_end(where, ending, strict, request, launches):
    def function(x):
        log.append("start")
        result = ending(x.sin() + 1)
        log.append("end")
        return result

    request.getfixturevalue(where)
    fused, x = tt.fuse(function, strict=strict), leaf("cpu")
    for _ in range(2):
        log = []
        with pytest.raises(tt.Unsupported) if strict and ending is not T else nullcontext():
            torch.testing.assert_close(fused(x), ending(x.sin() + 1))
        assert log == ["start", "end"]
    assert bool(launches) == (where == "emulated")


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(2))[1])
    backward = staticmethod(lambda ctx, gradient: 5 * gradient)


def test_state_advances_once_before_a_custom_function(device, launches):
    def program(wrap):
        def neuron(x):
            state["v"] = state["v"] * 0.5 + x
            return Round.apply(state["v"])

        state = {"v": torch.ones(24, 40, device=device)}
        return with_gradient(wrap(neuron), leaf(device)), state

    assert agrees_with_eager(program, launches) == 1


@torch.library.custom_op("tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)
compiled_helper = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")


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


def with_hooks_that_hold_the_tensor(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        y = x.sin()
        return y.sin().cumsum(0) * y


def through_an_unsafe_chunk(x):
    constant = torch.arange(80.0, device=x.device)
    constant.unsafe_chunk(2)[0].add_(1)
    return x * constant[:40]


def transposed_in_place(alias):
    def function(x):
        alias(y := x.detach() * 2, x).t_()
        return (y + 1) * x.sum()

    return function


def in_grad_mode_again(x):
    with torch.no_grad(), torch.enable_grad():
        return Round.apply(y := x * 2) + y


ON_THE_WAY = {
    "views": with_views,
    "inference mode": in_inference_mode,
    "hooks": with_hooks_that_hold_the_tensor,
    "a custom function of an input": Round.apply,
    "a custom function of a temporary": lambda x: Round.apply(x.sin() * 9),
    "a custom function in place": lambda x: Doubled.apply(x + 1),
    "a custom function under enable_grad": in_grad_mode_again,
    "vmap of an input": lambda x: x * torch.vmap(torch.sum)(x)[:, None],
    "vmap of a temporary": lambda x: torch.vmap(lambda row: row.sin() + 1)(x * 2),
    "a gradient by torch.func": lambda x: torch.func.grad(lambda y: y.sin().sum())(x * 2),
    "a checkpoint": lambda x: checkpoint(lambda y: torch.dropout(y.sin(), 0.5, True), x.sin(), use_reentrant=False),
    "a compiled helper": lambda x: compiled_helper(x) + x,
    "DLPack": lambda x: from_dlpack(to_dlpack(x.detach() * 2)) + x,
    "a custom op of a constant": lambda x: x * noise(torch.zeros_like(x)),
    "an unsafe chunk of a constant": through_an_unsafe_chunk,
    "an alias by broadcasting": transposed_in_place(lambda y, x: torch.broadcast_tensors(y, x)[0]),
    "an alias by as_tensor": transposed_in_place(lambda y, x: torch.as_tensor(data=y)),
    "a write behind autograd's back": lambda x: ((y := x.sigmoid()).data.round_(), y)[1],
}


@pytest.mark.parametrize("name", ON_THE_WAY)
def test_it_goes_on_with_eagers_tensors_and_graph(name, device, launches):
    def program(wrap):
        run = wrap(lambda x: T(ON_THE_WAY[name](x) * 2))
        return [with_gradient(run, leaf(device)) for _ in range(2)]

    assert agrees_with_eager(program, launches) >= 4


def test_cast_transpose_saturates_and_raises_its_amax_before_pytorch_reads_it(device, launches):
    def function(x, cell):
        return *tt.cast_transpose(x * 2, FP8, amax=cell), cell.sum()

    x, cells = torch.randn(48, 64, device=device) * 1000, torch.zeros(2, 1, device=device)
    found = tt.fuse(function)(x, cells[0])
    assert len(launches) == 1
    for one, expected in zip(found, function(x, cells[1]), strict=True):
        assert_identical(one, expected)


class Lazy(nn.Module):
    table = None

    def __init__(self, device):
        super().__init__()
        self.angles = torch.arange(960.0, dtype=torch.float64, device=device).view(24, 40)

    def forward(self, x):
        if self.table is None:
            self.table = self.angles.cos()
        return T((x * self.table).sin())


@pytest.mark.parametrize("kind", [Lazy, Rebuilt])
def test_a_cache_may_be_built_in_a_checkpoint(kind, device, launches):
    """Its recomputation then takes another graph, and must save the same tensors."""

    def program(wrap):
        module = wrap(kind(device))
        twice = partial(checkpoint, lambda x: module(module(x).T), use_reentrant=False)
        return [with_gradient(twice, leaf(device)) for _ in range(2)]

    assert agrees_with_eager(program, launches) >= 8


def test_what_a_hook_keeps_is_in_the_graph_of_the_result(device, launches):
    def program(wrap):
        model, kept = nn.Sequential(nn.GELU(), nn.PixelShuffle(2)), []
        run = wrap(model, strict=True)
        run(x := leaf(device, 2, 4, 8, 8))
        model[0].register_forward_hook(lambda module, args, output: kept.append(output))
        for _ in range(2):
            result = run(x)
            kept[-1].retain_grad()
            result.square().sum().backward()
        return kept, [output.grad for output in kept], x.grad

    assert agrees_with_eager(program, launches) >= 5


def test_what_it_keeps_and_returns_is_one_tensor(device, launches):
    kept, x = [], torch.randn(24, 40, device=device)
    whole, row = tt.fuse(lambda x: kept.append(y := T(x)) or (y, y[0]), strict=True)(x)
    row.zero_()
    assert whole is kept[0] and not whole[0].any() and torch.equal(whole[1:], x.T[1:]) and len(launches) == 1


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
        launches.clear()
        assert torch.equal(function(x, cache, True), function.fn(x, {}, True)) and len(launches) == 1


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_constants_that_it_reads(launches):
    fused = tt.fuse(lambda x: T(x * torch.tensor([float(len(x)), 2.0] * 32, device=x.device)), strict=True)
    x, graph = torch.ones(128, 64, device="cuda"), torch.cuda.CUDAGraph()
    expected = fused(x)
    with torch.cuda.graph(graph):
        found = fused(x)
    del fused
    gc.collect()
    others = [torch.full((64,), -9.0, device="cuda") for _ in range(5000)]
    graph.replay()
    assert torch.equal(found, expected) and len(launches) == 2 and others


@pytest.mark.gpu
def test_a_cuda_graph_may_capture_the_first_call_and_its_gradient(launches):
    fused, graph = tt.fuse(lambda x: T(x.sin() * 3), strict=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradient(fused, x := torch.ones(24, 40, device="cuda", requires_grad=True))
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(found, with_gradient(fused.fn, x.detach().requires_grad_()))
    assert len(launches) == 2


def doubled(x):
    return T(x * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("is_in_a_helper", [False, True])
def test_work_stays_on_the_stream_that_the_function_chose(is_in_a_helper, launches):
    """Python runs the lines under a stream, and a function that they call is fused."""

    def function(x):
        with torch.cuda.stream(side):
            return doubled(x) if is_in_a_helper else (x * 2).T.contiguous()

    fused, side, x = tt.fuse(function), torch.cuda.Stream(), torch.zeros(512, 512, device="cuda")
    fused(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        x.fill_(1)
    found = fused(x)
    torch.cuda.synchronize()
    assert bool((found == 2).all()) and len(launches) == 2 * is_in_a_helper


@pytest.mark.gpu
@pytest.mark.parametrize("is_its_own", [False, True])
def test_an_event_comes_after_the_kernel(is_its_own, launches):
    def function(x):
        y, event = doubled(x), torch.cuda.Event() if is_its_own else given
        event.record()
        return y, event

    fused, given, side = tt.fuse(function), torch.cuda.Event(), torch.cuda.Stream()
    fused(x := torch.randn(8192, 8192, device="cuda"))
    torch.cuda._sleep(100_000_000)
    found, event = fused(x.neg_())
    with torch.cuda.stream(side):
        event.wait()
        corner = found[-8:].clone()
    torch.cuda.synchronize()
    assert torch.equal(corner, 2 * x.T[-8:]) and len(launches) == 2
