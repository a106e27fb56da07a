"""What may change between two calls of a fused function, and what that costs."""

import math

import pytest
import torch
from support import T, assert_identical
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.pytorch.fusing.recording.interpreting import Interpreter

NUMBERS = (0.3, 7, -1.001, 1e-30, 3e38, 1e300, 2**40 + 1, math.inf, 0.3)
FACTOR = 1.0


@pytest.fixture
def recorded(monkeypatch):
    calls, real = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda self, node: calls.append(node) or real(self, node))
    return calls


def in_place(x, k):
    y = T(x)
    y *= k
    y /= k
    y -= k
    return y


CHANGING = {
    "product": lambda x, k: T(k * x),
    "sum": lambda x, k: T(torch.add(x.abs(), k)),
    "difference": lambda x, k: T(k - x),
    "quotient": lambda x, k: T(x / k),
    "inverse": lambda x, k: T(k / x),
    "comparison": lambda x, k: T((x > k) | (x == k)),
    "in place": in_place,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_number_is_not_recorded_and_gives_what_a_fixed_one_does(name, dtype, device, recorded, launches):
    function, x = CHANGING[name], torch.randn(48, 64, device=device, dtype=dtype)
    x[0, : len(NUMBERS)] = torch.tensor(NUMBERS, dtype=torch.float64)
    fused, expected = tt.fuse(function, strict=True), [tt.fuse(function, strict=True)(x, k) for k in NUMBERS]
    for k in (1.5, 2.5, 3, 4, math.inf):  # Dynamo has a graph for floats, one for integers, and one for an infinity
        fused(x, k)
    recorded.clear()
    launches.clear()
    for k, wanted in zip(NUMBERS, expected, strict=True):
        assert_identical(fused(x, k), wanted)
    assert not recorded and len({plan.kernel for plan in launches}) == 1


def test_no_tensor_is_made_of_a_changing_float(device, launches):
    x, fused = torch.randn(48, 64, device=device), tt.fuse(CHANGING["product"], strict=True)
    for k in (1.5, 2.5):
        fused(x, k)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        found = fused(x, 3.5)
    assert_identical(found, T(3.5 * x))
    assert len(launches) == 3 and not {"aten::item", "aten::lift_fresh"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("name", ["product", "quotient", "inverse", "in place"])
def test_each_backward_pass_has_its_own_calls_number(name, device, launches):
    x, fused = torch.rand(48, 64, device=device).add(1).requires_grad_(), tt.fuse(CHANGING[name], strict=True)
    numbers = 2.0, 3.0, 4.0, 5.0, 6.0
    for k, found in [(k, fused(x, k)) for k in numbers]:
        expected = torch.autograd.grad(CHANGING[name](x, k).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x), expected)
    assert len(launches) >= len(numbers)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: T(x / (k - 4)),
        lambda x, k: T(x.int() * (k + 0.5)),
        lambda x, k: T(x * (x[0, 0] * k)),
        lambda x, k: T(x + (torch.arange(64.0, device=x.device) * k).cumsum(0)),
        lambda x, k: T(torch.div(x, k, rounding_mode="floor")),
        lambda x, k: T(x.clamp(max=k / 8) ** k),
    ],
)
def test_other_numbers_are_right_too(function, device, launches):
    x, fused = torch.randn(48, 64, device=device) * 9, tt.fuse(function, strict=True)
    for k in (1, 2, 3, 4, 5):
        torch.testing.assert_close(fused(x, k), function(x, k))
    assert len(launches) >= 5


def test_a_changing_integer_that_no_float64_holds_is_rounded_once(device, launches):
    x, fused = torch.ones(48, 64, device=device), tt.fuse(CHANGING["product"], strict=True)
    for k in (2, 3, 4, 5, 2**60 + 2**36 + 1, -(2**60) - 2**36 - 1, 2**63 + 2**39 + 1):
        assert_identical(fused(x, k), T(k * x))
    assert len(launches) == 7


def test_a_global_an_attribute_and_a_branch_on_a_size_never_go_stale(device, recorded, launches, monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, x):
            x = x.relu() if len(x) > 48 else -x
            return T(self.activation(x) * FACTOR)

    layer = Layer()
    fused = tt.fuse(layer, strict=True)
    cases = [(rows, f, k) for rows in (48, 56) for f in (torch.abs, torch.neg) for k in (2.0, 3.0, 5.0)]
    for _ in range(3):
        recorded.clear()
        for rows, layer.activation, factor in cases:
            monkeypatch.setitem(globals(), "FACTOR", factor)
            x = torch.randn(rows, 64, device=device)
            assert_identical(fused(x), layer(x))
    assert not recorded and len(launches) == 3 * len(cases)


def test_a_changing_scale_of_cast_transpose_is_an_argument_too(device, recorded, launches):
    fused, x = (
        tt.fuse(lambda x, k: tt.cast_transpose(x + 1, torch.half, k), strict=True),
        torch.randn(48, 64, device=device),
    )
    for k in (0.5, 1.5, 0.3, 0.7):
        recorded.clear()
        assert_identical(fused(x, k)[1], T((x + 1) * k).half())
    assert not recorded and len(launches) == 4


def heads(x, table):
    x = x.view(1, len(x), -1, 16).transpose(1, 2)
    low, high = x.chunk(2, -1)
    return (x * table[: x.shape[2]] + torch.cat([-high, low], -1)).contiguous()


WITH_A_LENGTH = {
    "a sum": lambda x, table: T(torch.relu(x + x.detach())),
    "heads": heads,
    "a bias": lambda x, table: T(x * table[0].repeat(4) / len(x)).flatten()[3:],
    "a pad": lambda x, table: T(F.pad(x[1:], (0, 0, 2, 1)).flip(0).roll(3, 0)),
    "a split": lambda x, table: torch.stack([T(part) for part in x.unflatten(1, (2, -1)).unbind(1)]),
    "windows": lambda x, table: (x.unfold(0, 4, 2) * 2).transpose(1, 2).contiguous(),
    "patches": lambda x, table: T(F.unfold(x.view(1, 1, -1, 64), 2) * 2),
    "diagonals": lambda x, table: T(x.view(-1, 4, 16).diagonal(-2, 2, 0) * 2),
    "a shuffle": lambda x, table: T(F.pixel_shuffle(x.view(1, -1, 4, 16).transpose(1, 2), 2)),
    "a gate": lambda x, table: T(F.glu(x) * 2),
    "a factor": lambda x, table: T(F.interpolate(x[None, None], scale_factor=(2, 1)) * 2),
    "a size": lambda x, table: T(F.interpolate(x.T[None], 2 * len(x), mode="nearest-exact") * 2),
    "a bias in bfloat16": lambda x, table: T(x.bfloat16().relu() + table[:4].flatten().bfloat16()),
    "groups": lambda x, table: T(F.channel_shuffle(x.view(-1, 4, 16), 2)),
}


@pytest.mark.parametrize("name", WITH_A_LENGTH)
def test_a_new_length_is_not_recorded_forward_or_backward(name, device, recorded, launches):
    fused, table = tt.fuse(WITH_A_LENGTH[name], strict=True), torch.randn(200, 16, device=device, requires_grad=True)
    for rows in (72, 80, 88, 96, 104, 120, 136):
        recorded.clear()
        x = torch.randn(rows, 64, device=device, requires_grad=True)
        results = [f(x, table) for f in (fused, fused.fn)]
        found = [(y, *torch.autograd.grad(y, (x, table), results[1], allow_unused=True)) for y in results]
        torch.testing.assert_close(*found)
        assert rows < 104 or not recorded
    assert len(launches) >= 14
