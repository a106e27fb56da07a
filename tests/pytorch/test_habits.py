"""Functions as people write them: in place, as modules, with constants, and with results of every kind."""

import gc
import threading
import weakref

import pytest
import torch
from functions import facts_of
from support import T, run_python
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import tma_transpose as tt
from tma_transpose.pytorch.fusing.recording.nodes import Memory
from tma_transpose.pytorch.fusing.recording.outline import Forms
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.targets import analyze_target


def in_place(x):
    y = T(x)
    view = y[2:9]
    y += 1
    view.mul_(2).clamp_(max=3)
    y[:, ::3] = 7
    return F.relu(y, inplace=True), view


def filled_by_parts(x):
    out = x.new_zeros(70, 48)
    out[:64] = x.T
    return [out.T[..., : len(out) - 1].contiguous()]


def with_constants(x):
    mean = torch.tensor([0.5, 0.25] * 32).to(x.device)
    causal = torch.ones(x.shape, dtype=torch.bool, device=x.device).tril()
    return [T((x - mean).masked_fill(~causal, 0) * torch.arange(64, device=x.device))]


def under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return [T(x.bfloat16().round().clamp(1, 2) ** 2), torch.cat([x.bfloat16(), x], 1)[:, 32:96] + 1]


def masked(x):
    y = T(x)
    y[y < 0] = 0
    y[y[:, 0] > 1] = -2.5
    return [y]


def with_remarks(x):
    with torch.profiler.record_function("a label"):
        torch._assert(x.device != torch.device("meta") and not x.is_mps, "a check")
        assert torch.can_cast(x.dtype, torch.float64)
        return [T(x.to(torch.promote_types(x.dtype, torch.float64)))]


# Each with its count of kernels.
FUNCTIONS = {
    "in place": (in_place, 1),
    "filled by parts": (filled_by_parts, 1),
    "a number under a mask": (masked, 1),
    "glu": (lambda x: [F.glu(x.view(2, 24, 64).mT, 1)], 1),
    "remarks": (with_remarks, 1),
    "constants": (with_constants, 1),
    "autocast": (under_autocast, 1),
    "no transpose": (lambda x: [x * 2 + 1], 1),
    "the same result twice": (lambda x: [T(x), T(x)], 1),
    "several layouts": (lambda x: [x + 1, T(x + 1), (x + 1).view(6, 8, 64).permute(2, 0, 1).contiguous()], 1),
    "several sizes": (lambda x: [T(part) for part in x.split([32, 8, 8])], 2),
    "an input and its views": (lambda x: [x, x.contiguous(), x.T[1:], x.detach(), T(x)], 1),
    "an empty result": (lambda x: [x[:0].T + 1, T(x)], 1),
    "a constant result": (lambda x: [torch.ones_like(x), torch.tensor([1.0], device=x.device), T(x)], 1),
    "a number to a power": (lambda x: [2 ** x.round().T], 1),
    "a quotient by one element": (lambda x: [x.T // x[0, 0].abs().ceil()], 1),
    "an expanded half beside a float": (
        lambda x: [x[:6, :8].bfloat16().expand(4, 6, 8) + x.view(8, 96, 4)[:, :6].mT.permute(1, 2, 0)],
        1,
    ),
    "a mask to a power": (lambda x: [T((x > 0) ** True)], 1),
    "bytes under a wide number": (
        lambda x: [T(1000 // (x.abs().byte() + 1)), T(torch.where(x > 0, x.abs().byte(), -1))],
        1,
    ),
    "a named result": (lambda x: [T(x * torch.arange(192, device=x.device).view(3, 64).max(0).values)], 1),
    "a size, which `new` tells from a tuple": (lambda x: [T(x + x.new(x.shape).fill_(1)), T(x + x.new((2,)))], 1),
    "a wide integer under a mask": (lambda x: [T(x.half().masked_fill(x > 0, x[0, 0].long()))], 1),
    "a list that it shortens": (lambda x: [T(list(torch.ops.aten.split(x, 16)).pop())], 1),
    "a power in place": (lambda x: [T(x).pow_(2), T(x.abs().round()).pow_(T(x).abs().ceil())], 1),
    "a floor quotient in place": (lambda x: [T(x).floor_divide_(T(x).abs().ceil())], 1),
    "a complex divisor that is real": (lambda x: [T(x / (2 + 0j))], 1),
    "dropout that is off": (lambda x: [T(F.dropout(x, training=False))], 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_layouts_and_aliases_are_eagers(name, device, launches):
    function, kernels = FUNCTIONS[name]
    fused = tt.fuse(function, strict=True)
    for _ in range(2):
        x = torch.randn(48, 64, device=device)
        found, expected = fused(x), function(x)
        assert facts_of(found, [x]) == facts_of(expected, [x])
        torch.testing.assert_close(found, expected)
        for result in (result for result in found if result.untyped_storage().data_ptr() != x.data_ptr()):
            result.zero_()  # the next call must not see it
    assert len(launches) == 2 * kernels


def test_a_gpus_layout_follows_the_operands_and_not_copies_of_them():
    half, across = torch.empty(1, 6, 8, dtype=torch.bfloat16).expand(4, 6, 8), torch.empty(8, 6, 4).permute(2, 1, 0)
    inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (half, across)]
    (result,) = analyze_target(torch.add, inputs)[0].results
    assert result.tensor.strides == (half[0].float().expand(4, 6, 8) + across).stride() != (half + across).stride()


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(64)), 1
        self.register_buffer("mean", torch.randn(64))

    def forward(self, x, *, gain=1.0):
        return T((x - self.mean) * self.weight * gain + self.shift)


def test_a_module_follows_its_parameters_buffers_and_attributes(device, launches):
    module, x = Affine().to(device), torch.randn(48, 64, device=device)
    fused = tt.fuse(module, strict=True)
    for step in range(2):
        module.mean, module.shift = torch.randn(64, device=device), step
        found, expected = fused(x, gain=2.0), module(x, gain=2.0)
        assert torch.equal(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), module.weight) for y in (found, expected)))
    assert len(launches) == 4 and tt.explain(module, [x]).reason is None


def test_calls_that_start_alike_and_then_differ_share_no_state(device, launches):
    @tt.fuse(strict=True)
    def function(x, index, doubles):
        y = x + 1
        if doubles:
            y *= 2
        return T(y[index])

    x = torch.randn(3, 4, 16, 16, device=device)
    for doubles in (True, False, True):
        assert torch.equal(function(x, (1, 2), doubles), function.fn(x, (1, 2), doubles))
    assert len(launches) == 3
    assert torch.equal(function(x, [1, 2], True), function.fn(x, [1, 2], True))
    with pytest.raises(tt.Unsupported, match="`getitem`"):
        function(x, (slice(None), [1, 2]), True)


def test_a_list_that_changes_later_does_not_reach_the_trace(device, launches):
    class Shifts(list):
        pass

    fused = tt.fuse(lambda x, shifts, negate: T(-x.roll(shifts, 0) if negate else x.roll(shifts, 0)))
    fused(x := torch.randn(48, 64, device=device), shifts := Shifts([1]), False)
    shifts[0] = 5
    assert torch.equal(fused(x, Shifts([1]), True), T(-x.roll(1, 0))) and len(launches) == 2


@pytest.mark.parametrize(
    "restride",
    [torch.ops.aten.t_, lambda y: torch.ops.aten.transpose_(y, 0, 1), lambda y: y.as_strided_((48, 48), (1, 48))],
)
def test_new_strides_in_place_are_not_taken_for_new_values(restride, device):
    def function(x):
        row = (y := x + 1)[0]
        restride(y)
        return row

    assert torch.equal(tt.fuse(function)(x := torch.randn(48, 48, device=device)), function(x))


def test_a_shape_that_it_returns_is_still_one(device, launches):
    _, shape = tt.fuse(lambda x: (T(x), x.shape), strict=True)(torch.randn(48, 64, device=device))
    assert shape.numel() == 48 * 64 and len(launches) == 1


@pytest.mark.parametrize("function", [T, lambda x: x.T.softmax(0)])
@pytest.mark.parametrize("rows", [48, 0])
def test_no_tensor_waits_for_the_cycle_collector(function, rows, device, monkeypatch):
    fused = tt.fuse(function)
    fused(torch.randn(rows, 64, device=device))
    monkeypatch.delattr(gc, "collect")
    gc.disable()
    try:
        for _ in range(2):
            x = torch.randn(rows, 64, device=device)
            references = [weakref.ref(x), weakref.ref(fused(x))]
            del x
            assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_a_constant_is_made_under_the_autocast_of_its_line(device, launches):
    def function(x):
        with torch.autocast(device, enabled=False):
            angles = torch.arange(1000.0, 1016.0, device=device)[:, None] @ torch.full((1, 8), 0.1, device=device)
        return T(x) * angles

    x = torch.ones(8, 16, device=device)
    with torch.autocast(device):
        torch.testing.assert_close(tt.fuse(function, strict=True)(x), function(x))
    assert len(launches) == 1


def test_old_shapes_are_forgotten(device, launches):
    def handles_after(shapes):
        for rows in shapes:
            assert fused(x[: 8 * rows]).shape == (8, 8 * rows)
        gc.collect()
        return sum(type(one) in (StandIn, Memory, Forms) for one in gc.get_objects())

    fused, x = tt.fuse(lambda x: T(x + 1), strict=True), torch.ones(4800, 8, device=device)
    first = handles_after(range(1, 300))
    assert handles_after(range(300, 600)) <= first and len(launches) == 599


def test_threads_leave_no_mode_behind():
    def trace(rows):
        for extra in range(20):
            verdicts.append(fused(torch.ones(rows + extra, 8)).shape == (8, rows + extra))

    fused, verdicts = tt.fuse(lambda x: T(x + 1), strict=True), []
    threads = [threading.Thread(target=trace, args=(rows,)) for rows in (8, 8, 12, 40)]
    for start_or_join in (threading.Thread.start, threading.Thread.join):
        list(map(start_or_join, threads))
    assert verdicts == [True] * 80 and not is_in_torch_dispatch_mode()


def test_only_fuse_loads_dynamo_and_not_before_its_first_call():
    code = """
import sys, torch, tma_transpose as tt
x, fused = torch.randn(64, 64, requires_grad=True), tt.fuse(torch.neg)
tt.contiguous(tt.transpose(x).T).sum().backward(), tt.cast_transpose(x, torch.half), tt.quantize(x, "row")
print("torch._dynamo" in sys.modules, "sympy" in sys.modules)
"""
    assert run_python(code) == "False False"
