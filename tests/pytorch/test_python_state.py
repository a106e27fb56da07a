"""Whatever the Python of a fused function reads or changes, it does so once, and as it would with no `fuse`."""

import collections
import contextvars
import functools
import gc
import itertools
import logging
import os
import random
import threading
import warnings
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import T, agrees_with_eager, run_python
from torch import nn
from torch.nn.utils import parametrize

import tma_transpose as tt
from tma_transpose.pytorch.fusing.capture.following import MOST_CAPTURES

CALLS = 4
GAIN = 1.0


def a_generator_of_its_own(device):
    generator = random.Random(3)
    return lambda x: x.int() * generator.uniform(0, 9)


def numpy_state(device):
    generator, table = np.random.default_rng(0), np.ones(40, np.float32)

    def function(x):
        table[:] += generator.random()
        return x * torch.from_numpy(table).to(device)

    return function


def a_numpy_write_between_two_reads(device):
    array = np.ones((), np.float32)
    scale = torch.from_numpy(array)

    def function(x):
        before = x * scale + 1
        array[...] += 1
        return before + x * scale

    return function


def an_iterator(device):
    steps = itertools.count(1)
    return lambda x: x * next(steps)


def a_python_generator(device):
    def noise():
        while True:
            yield torch.rand(40, device=device)

    source = noise()
    return lambda x: x * next(source)


def a_list_iterator(device):
    source = iter([torch.rand(40, device=device) for _ in range(CALLS)])
    return lambda x: x * next(source)


def a_queue(device):
    last = collections.deque(maxlen=2)
    return lambda x: last.append(x * 2) or sum(last)


def a_default_dict(device):
    counts = collections.defaultdict(int)

    def function(x):
        counts["calls"] += 1
        return x * counts["calls"]

    return function


def a_cached_tensor(device):
    @functools.cache
    def noise(length):
        return torch.rand(length, device=device)

    return lambda x: x * noise(x.shape[1])


def a_cached_list(device):
    @functools.cache
    def seen():
        return []

    return lambda x: seen().append(0) or x * len(seen())


def a_cached_property(device):
    class Holder:
        @functools.cached_property
        def noise(self):
            return torch.rand(40, device=device)

    holder = Holder()
    return lambda x: x * holder.noise


def a_class_attribute(device):
    class Counter:
        calls = 0

    def function(x):
        Counter.calls += 1
        return x * Counter.calls

    return function


def a_mutable_default(device):
    def function(x, seen=[]):  # noqa: B006
        seen.append(x + 1)
        return seen[0] * len(seen)

    return function


def a_thread_local(device):
    local, variable = threading.local(), contextvars.ContextVar("calls", default=0)

    def function(x):
        local.calls = getattr(local, "calls", 0) + 1
        variable.set(variable.get() + 2)
        return x * local.calls + variable.get()

    return function


def a_dataclass(device):
    @dataclass
    class Average:
        value: torch.Tensor = field(default_factory=lambda: torch.zeros(24, 40, device=device))

    average = Average()

    def function(x):
        average.value = average.value * 0.9 + x * 0.1
        return average.value

    return function


def a_thread_inside(device):
    def function(x):
        y, found = x + 1, []
        thread = threading.Thread(target=lambda: found.append(y.sum()))
        thread.start()
        thread.join()
        return y * found[0]

    return function


def a_failure_that_it_catches(device):
    def function(x):
        square = x[:, :24] @ x[:, :24].T * x[0, 0].sign()
        try:
            return x * torch.linalg.cholesky(square + torch.eye(24, device=device))[0, 0]
        except torch.linalg.LinAlgError:
            return -x

    return function


def a_wrong_shape_that_it_catches(device):
    def function(x):
        try:
            return x.view(7, -1)
        except RuntimeError:
            return -x

    return function


def a_seed(device):
    generator = torch.Generator(device)

    def function(x):
        first = torch.rand_like(x)
        torch.manual_seed(5)
        return x * first + torch.rand(40, device=device) + torch.rand(40, device=device, generator=generator)

    return function


def a_default_dtype(device):
    def function(x):
        third = torch.ones(40, device=device) / 3
        torch.set_default_dtype(torch.bfloat16)
        try:
            return x * third * (torch.ones(40, device=device) / 3)
        finally:
            torch.set_default_dtype(torch.float32)

    return function


def a_torchscript_helper(device):
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("the newest torch has dropped TorchScript")
    unit = torch.jit.CompilationUnit("def doubled(x):\n  x.mul_(2)\n  return x + 1\n")
    return lambda x: unit.doubled(y := x + 1) * y


def a_reshape_in_place(device):
    def function(x):
        y = x * 2
        y.unsqueeze_(0).transpose_(1, 2)
        return y[0, : y.shape[1] - 1]

    return function


def a_named_tuple(device):
    state = [collections.namedtuple("State", "mean count")(torch.zeros(40, device=device), 1)]

    def function(x):
        state[0] = state[0]._replace(mean=state[0].mean + x[0])
        return x * state[0].count + state[0].mean * len(state[0])

    return function


def a_least_recently_used_table(device):
    table = collections.OrderedDict(a=1, b=2, c=3)

    def function(x):
        table.move_to_end(key := next(iter(table)))
        return x * table[key]

    return function


def a_list_that_is_repeated_in_place(device):
    def function(x, seen=[0]):  # noqa: B006
        before = len(seen)
        seen *= 2
        return x * before

    return function


def numpy_numbers(device):
    scales = iter(np.arange(1, 9) / 7)
    count, third = np.int64(3), np.float32(1 / 3)
    return lambda x: (x.int() * next(scales) + count) * third


def a_lazy_module(device):
    layer = nn.LazyLinear(40, device=device)
    return lambda x: layer(x) + torch.rand_like(x)


def inexact_arithmetic_on_a_number(device):
    state = SimpleNamespace(number=0.1)

    def function(x):
        state.number *= 3
        return x * ((state.number + 1e16) - 1e16 + 1)

    return function


def clipped_gradients(device):
    weight = nn.Parameter(torch.ones(24, 40, device=device))

    def function(x):
        weight.grad = x * 2
        nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
        torch._foreach_add_([weight.grad], 1)
        return weight.grad * 3

    return function


def the_base_of_a_view(device):
    def function(x):
        y = x * 2
        view = y[2:]
        y += 1
        return view._base * 2

    return function


def a_switch_that_it_restores(device):
    def function(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        return y * (1 + torch.backends.cuda.flash_sdp_enabled())

    return function


PROGRAMS = [
    *(a_named_tuple, a_least_recently_used_table, a_list_that_is_repeated_in_place, numpy_numbers, a_lazy_module),
    *(inexact_arithmetic_on_a_number, clipped_gradients, the_base_of_a_view, a_switch_that_it_restores),
    *(a_generator_of_its_own, numpy_state, a_numpy_write_between_two_reads, an_iterator, a_python_generator),
    *(a_list_iterator, a_queue, a_default_dict, a_cached_tensor, a_cached_list, a_cached_property, a_class_attribute),
    *(a_mutable_default, a_thread_local, a_dataclass, a_thread_inside, a_failure_that_it_catches, a_seed),
    *(a_wrong_shape_that_it_catches, a_default_dtype, a_torchscript_helper, a_reshape_in_place),
    lambda device: lambda x: x.int() * random.random() + random.choice([1, 2, 3]) * random.gauss(0, 1),
    lambda device: lambda x: x * (1 + torch.compiler.is_compiling() + torch.compiler.is_dynamo_compiling()),
    lambda device: lambda x: x * 2 if x[0, 0] > 0 else x / x.abs().max().item(),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", PROGRAMS, ids=lambda make: make.__name__)
def test_its_state_advances_as_in_eager(make, device, launches):
    def program(wrap):
        function = make(device)
        run = wrap(lambda x: T(function(x)))
        return [run(torch.randn(24, 40, device=device)) for _ in range(CALLS)], torch.rand(2), random.random()

    assert agrees_with_eager(program, launches) >= CALLS


class Settings:
    gain = 1.0

    def offset(self):
        return 0


def test_what_changes_between_calls_is_seen(device, launches, monkeypatch):
    def function(x, scale=[1.0]):  # noqa: B006
        gain = GAIN * Settings.gain * scale[0] * float(os.environ["GAIN"]) * table["w"].shape[0]
        return T(model(x) * gain + table["settings"].offset())

    def reloaded(x, scale):
        return T(model(x) - table["w"].shape[0])

    monkeypatch.setenv("GAIN", "1")
    model, x = nn.Sequential(nn.Linear(40, 40), nn.Dropout(1.0)).to(device).eval(), torch.randn(24, 40, device=device)
    fused, table = tt.fuse(function), {"w": nn.Parameter(torch.ones(2)), "settings": Settings()}
    changes = (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: monkeypatch.setattr(Settings, "gain", 3.0),
        lambda: monkeypatch.setattr(Settings, "offset", lambda self: 9),
        lambda: monkeypatch.setenv("GAIN", "5"),
        lambda: function.__defaults__[0].insert(0, 7.0),
        lambda: setattr(table["w"], "data", torch.ones(3)),
        lambda: model[0].register_forward_hook(lambda module, args, output: output + 1),
        lambda: model.register_forward_pre_hook(lambda module, args: -args[0]),
        lambda: model.append(nn.Tanh()),
        lambda: setattr(model[0], "forward", torch.sin),
        model.train,
        lambda: setattr(function, "__defaults__", ([11.0],)),
        lambda: setattr(function, "__code__", reloaded.__code__),
    )
    for place, change in enumerate(changes):
        change()
        launches.clear()
        assert torch.allclose(fused(x), function(x)) and launches, place


def test_a_hook_of_all_modules_runs(device, launches):
    def program(wrap):
        run, x = wrap(nn.Sequential(nn.ReLU(), nn.PixelShuffle(2))), torch.randn(2, 4, 8, 8, device=device)
        first = run(x)
        with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
            return first, run(x)

    assert agrees_with_eager(program, launches) == 2


def test_a_cached_parametrization_is_computed_once(device, launches):
    class Noisy(nn.Module):
        def forward(self, weight):
            return weight + torch.rand_like(weight)

    def program(wrap):
        layer = parametrize.register_parametrization(nn.Linear(40, 40, device=device), "weight", Noisy())
        run, x = wrap(lambda x: T(layer(x) * 2)), torch.randn(24, 40, device=device)
        first = run(x)
        with parametrize.cached():
            return first, run(x), run(x)

    assert agrees_with_eager(program, launches) == 3


def test_what_it_prints_warns_and_logs_comes_once_a_call(device, launches, capfd, caplog):
    def function(x):
        y = T(x + 1)
        print("printed")
        warnings.warn("warned", stacklevel=1)
        logging.getLogger("theirs").warning("logged")
        return T(y * y.sum().item())

    fused, x = tt.fuse(function), torch.randn(24, 40, device=device)
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            fused(x)
    logged = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert ([str(one.message) for one in caught], logged) == (["warned"] * 2, ["logged"] * 2)
    assert capfd.readouterr() == ("printed\n" * 2, "") and len(launches) == 4


def test_it_returns_whatever_the_function_does(device, launches):
    cache, x = [], torch.randn(24, 40, device=device)
    found, same = tt.fuse(lambda x, cache: (SimpleNamespace(y=T(x), shape=x.shape), cache))(x, cache)
    assert torch.equal(found.y, x.T) and found.shape.numel() == 960 and same is cache and len(launches) == 1


def test_a_generator_that_it_returns_runs_when_it_is_asked(device, launches):
    def program(wrap):
        def function(x):
            y = T(x + 1)
            return (y * scale[0] for _ in range(2))

        scale = [1]
        found = wrap(function)(torch.randn(24, 40, device=device))
        scale[0] = 2
        return list(found)

    assert agrees_with_eager(program, launches) == 1


def test_what_keeps_changing_is_named_once_and_the_values_stay_right(device, launches):
    def function(x):
        return T(x * len(state.name))

    def call():
        state.name += "+"
        return fused(x)[0, 0].item()

    state, fused, x = SimpleNamespace(name=""), tt.fuse(function), torch.ones(8, 8, device=device)
    with pytest.warns(UserWarning, match=rf"`function` at {__file__}:\d+ {MOST_CAPTURES} times.*name") as caught:
        assert [call() for _ in range(MOST_CAPTURES + 9)] == [n + 1 for n in range(MOST_CAPTURES + 9)]
    assert len(caught) == 1 and len(launches) >= MOST_CAPTURES


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_list_that_keeps_growing_stays_fused(device, launches):
    def function(x):
        log.append(y := T(x + 1))
        return T(y * 2)

    log, fused, x = [], tt.fuse(function), torch.ones(8, 8, device=device)
    for count in range(1, MOST_CAPTURES + 9):
        launches.clear()
        assert fused(x)[0, 0] == 4 and len(log) == count and launches


def test_a_fused_model_is_freed(device, launches):
    model = nn.Sequential(nn.ReLU(), nn.PixelShuffle(2), nn.Linear(16, 4)).to(device)
    model.forward, weight = tt.fuse(model.forward), weakref.ref(model[2].weight)
    model(torch.randn(2, 4, 8, 8, device=device))
    del model
    gc.collect()
    assert launches and weight() is None


def test_each_function_has_its_own_limit_and_the_users_compiler_is_as_it_was(device, launches):
    def function(x):
        return T(x + 1)

    def backend(graph, inputs):
        compiled.append([type(x) for x in inputs])
        return graph

    settings, compiled = torch._dynamo.config.get_config_copy(), []
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.int32
    for fused in (tt.fuse(function, strict=True), tt.fuse(function, strict=True)):
        for dtype, rank, rows in itertools.product(dtypes, (2, 3, 4), (4, 6)):
            x = torch.ones((rows,) * rank, dtype=dtype, device=device)
            assert torch.equal(fused(x), function(x))
    assert len(launches) == 48 and torch._dynamo.config.get_config_copy() == settings
    torch.compile(function, backend=backend, fullgraph=True)(torch.ones(5, 7))
    assert compiled == [[torch.Tensor]]  # with no symbolic size


def test_threads_share_a_function_whose_shapes_change(device, launches):
    def work(rows):
        for more in range(12):
            x = torch.randn(rows + 8 * more, 8, device=device, requires_grad=True)
            with lock:  # the emulator runs one kernel at a time
                verdicts.append(torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fused, fused.fn))))

    lock = threading.Lock() if device == "cpu" else threading.Semaphore(8)
    fused, verdicts = tt.fuse(lambda x: T(x * x), strict=True), []
    threads = [threading.Thread(target=work, args=(8 * n,)) for n in (1, 1, 2, 3, 5, 8, 13, 21)]
    for start_or_join in (threading.Thread.start, threading.Thread.join):
        list(map(start_or_join, threads))
    assert verdicts == [True] * 96 and len(launches) == 2 * 96


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [False, True])
def test_an_error_is_eagers_and_a_good_call_after_it_is_fused(strict, device, launches, capfd):
    def function(x, y):
        log.append(len(x))
        if len(x) > 99:
            raise KeyError("its own")
        return T(x + y)

    fused, log, x = tt.fuse(function, strict=strict), [], torch.randn(48, 64, device=device)
    with pytest.raises(RuntimeError, match=r"size of tensor a \(64\) must match"):
        fused(x, x.T)
    with pytest.raises(KeyError, match="its own"):
        fused(x.repeat(3, 1), x)
    assert torch.equal(fused(x, x), T(x + x)) and log == [48, 144, 48] and len(launches) == 1
    assert capfd.readouterr().err == ""


def test_an_error_in_a_graph_leaves_no_context_open(emulated, launches):
    def function(x, index):
        y = T(x + 1)
        with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode():
            return y.index_select(0, index)

    with pytest.raises(IndexError):
        tt.fuse(function)(torch.randn(8, 8), torch.tensor([9]))
    assert torch.is_grad_enabled() and not (torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled())
    assert torch.autocast_increment_nesting() == 1 == torch.autocast_decrement_nesting() + 1 == len(launches)


def test_an_error_that_only_values_cause_reaches_the_functions_own_handlers(emulated, launches):
    def program(wrap):
        def function(x, index):
            y = T(x + 1)
            try:
                with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                    return y.index_select(0, index)
            except IndexError:
                return -y
            finally:
                log.append(len(log))

        log, run = [], wrap(function)
        results = [run(torch.randn(8, 8), torch.tensor([row])) for row in (1, 9, 2)]
        return results, log, torch.backends.cuda.flash_sdp_enabled()

    assert agrees_with_eager(program, launches) == 3


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "LBFGS": functools.partial(torch.optim.LBFGS, max_iter=2),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_inside_keeps_its_settings_and_takes_eagers_steps(make, device, launches):
    def program(wrap):
        weight, x = nn.Parameter(torch.randn(32, 48, device=device)), torch.randn(32, 48, device=device)
        optimizer = make([weight])
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure():
            optimizer.zero_grad()
            (loss := T(weight * x).square().mean()).backward()
            return loss

        @wrap
        def step():
            optimizer.step(closure)
            schedule.step()
            return T(weight.detach() + x)

        results = [step() for _ in range(CALLS)]
        settings = {
            name: float(value) for name, value in optimizer.param_groups[0].items() if type(value) in (bool, float)
        }
        return results, settings, optimizer.state[weight].get("step")

    assert agrees_with_eager(program, launches, rtol=0, atol=0) == CALLS


def test_fuse_leaves_the_rest_of_pytorch_as_it_was():
    code = """
import torch, tma_transpose as tt
before = torch.optim.LBFGS.step
tt.fuse(lambda x: (x + 1).T.contiguous(), strict=True)(torch.ones(8, 8))
try:
    torch.distributions.Normal(0.0, -1.0)
except ValueError:
    print(torch.optim.LBFGS.step is before)
"""
    assert run_python(code) == "True"


def test_a_call_with_a_wrong_argument_leaves_no_graph_for_later_calls(device, launches):
    class Layer(nn.Module):
        def forward(self, x):
            return T(torch.cat([bias.expand(len(x), -1), x], 1))

    bias, x = torch.randn(1, 8, device=device), torch.randn(48, 56, device=device)
    with pytest.raises(TypeError):
        tt.fuse(Layer())("x")
    assert torch.equal(tt.fuse(Layer(), strict=True)(x), Layer()(x)) and len(launches) == 1


@pytest.mark.parametrize("outer", ["fuse", "compile"])
def test_a_fused_attribute_is_bound_only_where_python_binds_it(outer, device, launches):
    class Layer(nn.Module):
        @tt.fuse
        def first(self, x):
            return x + 1

        def forward(self, x):
            return self.last(self.second(self.first(x)))

    Layer.second = tt.fuse(lambda self, x: x.relu())
    layer, x = Layer(), torch.randn(3, 48, 56, device=device)
    layer.forward, layer.last = tt.fuse(layer.forward), tt.fuse(nn.PixelUnshuffle(2))
    model = nn.Sequential(layer)
    whole = tt.fuse(model, strict=True) if outer == "fuse" else torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(whole(x), layer.last.fn((x + 1).relu())) and len(launches) == (outer == "fuse")
