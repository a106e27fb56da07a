"""Numbers that a fused function takes or computes with, where Dynamo's arithmetic is not Python's or NumPy's."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import FP8, T, assert_identical
from torch.nn import functional as F

import tma_transpose as tt

FLOATS = [np.float64(value) for value in (2.675, 3.0, 0.5, 2.675)]
INTEGERS = [np.int64(value) for value in (3, 5, 2, 3)]
WITH_A_TENSOR = {
    "on the right": lambda x, number: x * number,
    "on the left": lambda x, number: number - x,
    "compared": lambda x, number: x * 4 > number,
    "with integers": lambda x, number: x.int() * number,
    "in a method": lambda x, number: x.add(x, alpha=number),
    "in a function": lambda x, number: F.leaky_relu(x, number),
}
INNER = tt.fuse(lambda x, number: x * round(number, 2))
BY_ITSELF = {
    "rounded": lambda x, number: x * round(number, 2),
    "inverted": lambda x, number: x * int(~(number > 1)),
    "truths added": lambda x, number: x * ((number > 0) + (number > 1)),
    "its type": lambda x, number: x * (2 if type(number) in (int, float) else 3),
    "after a tensor": lambda x, number: x * number * int(~(number > 1)),
    "made Python's": lambda x, number: x * (1 - float(number)) + int(number) * math.sqrt(number),
    "in a fused function": lambda x, number: INNER(x, number),
    "in a list": lambda x, number: x * int(~(sum([number, number]) > 1)),
    "its tensor's dtype": lambda x, number: x.to(torch.tensor(number).dtype),
}


@pytest.mark.parametrize("numbers", [FLOATS, INTEGERS], ids=["floats", "integers"])
@pytest.mark.parametrize("name", WITH_A_TENSOR)
def test_a_numpy_number_joins_the_kernel_of_a_tensor_that_it_meets(name, numbers, device, launches):
    def function(x, number):
        return T(WITH_A_TENSOR[name](WITH_A_TENSOR[name](x, number).float(), state.number))

    fused, x, state = tt.fuse(function, strict=True), torch.randn(24, 40, device=device), SimpleNamespace()
    for number, state.number in zip(numbers, reversed(numbers), strict=True):
        torch.testing.assert_close(fused(x, number), function(x, number))
    assert len(launches) == len(numbers)


def test_a_numpy_scale_keeps_a_cast_in_one_kernel(device, launches):
    fused = tt.fuse(lambda x, scale: tt.cast_transpose(x + 1, FP8, scale)[1], strict=True)
    x = torch.randn(32, 48, device=device)
    for scale in FLOATS:
        assert_identical(fused(x, scale), T(((x + 1) * scale).to(FP8)))
    assert len(launches) == len(FLOATS)


@pytest.mark.parametrize("numbers", [FLOATS, INTEGERS], ids=["floats", "integers"])
@pytest.mark.parametrize("name", BY_ITSELF)
def test_a_numpy_number_keeps_numpys_arithmetic(name, numbers, device, launches):
    def function(x, number):
        return T(BY_ITSELF[name](x, number) + 1)

    fused, x = tt.fuse(function), torch.randn(24, 40, device=device)
    for number in numbers:
        torch.testing.assert_close(fused(x, number), function(x, number))
    assert len(launches) >= len(numbers)


def test_the_steps_after_a_call_with_a_numpy_number_are_fused(device, launches):
    def function(x, number):
        return (x * round(number, 2)).T.contiguous()

    x = torch.randn(24, 40, device=device)
    assert_identical(tt.fuse(function)(x, FLOATS[0]), function(x, FLOATS[0]))
    assert ["mul" in {step.op for step in plan.problem.program.steps} for plan in launches] == [True]


@pytest.mark.parametrize("number", [FLOATS[0], INTEGERS[0]], ids=repr)
def test_a_numpy_number_comes_back_as_one(number, device, launches):
    fused = tt.fuse(lambda x, number: (T(x * number), number, number * 2))
    _, same, doubled = fused(torch.randn(24, 40, device=device), number)
    assert same is number and repr(doubled) == repr(number * 2) and len(launches) == 1


@pytest.mark.parametrize("choose", [min, max])
def test_the_least_or_greatest_of_changing_numbers_keeps_its_type(choose, device, launches):
    def function(x, factor, count):
        listed = choose([2.5, count, 3]), choose(map(abs, (factor, 1))), choose({0: factor, 1: 1}.values(), default=0)
        return [T(x * chosen) for chosen in (choose(factor, 1), *listed, choose(iter(()), default=factor))]

    fused, x = tt.fuse(function, strict=True), torch.randint(9, (24, 40), device=device)
    for numbers in ((2.5, 2), (3.5, 4), (0.5, 5), (0.25, 2), (1.5, 7), (4.5, 2)):
        for pair in zip(fused(x, *numbers), function(x, *numbers), strict=True):
            assert_identical(*pair)
    assert len(launches) == 6


def test_a_negative_base_keeps_its_sign(device, launches):
    def function(x, step):
        return T(x * (-1) ** step + (-0.5) ** torch.arange(40, device=x.device))

    fused, x = tt.fuse(function), torch.randn(24, 40, device=device)
    for step in range(5):
        torch.testing.assert_close(fused(x, step), function(x, step))
    assert len(launches) == 5


TEXTS = {
    "alone": lambda k: f"{k}",
    "in a sentence": lambda k: f"step {k!r} of {k + 1}",
    "aligned": lambda k: f"{k:7}",
    "rounded": lambda k: f"{k:.2f}",
    "as a key": lambda k: {f"{k}": len(f"{k}")},
    "looked up": lambda k: {"30": 1}.get("{}".format(k)),  # noqa: UP032
    "among keys": lambda k: "{}".format(k) in {"30": 1},  # noqa: UP032
    "in a list": lambda k: "30" in ["{}".format(k)],  # noqa: UP032
    "in a set": lambda k: "30" in {"{}".format(k)},  # noqa: UP032
    "by the builtin": lambda k: (format(255, "x"), format(k, "07")),
    "a zero": lambda k: f"{0.0 * k * (3 - k)}",
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_changing_number_gets_pythons_text(name, device, launches):
    fused, x = tt.fuse(lambda x, k: (T(x * k), TEXTS[name](k))), torch.randn(24, 40, device=device)
    for k in (1.5, 2.25, 3.125, 2, 30, 400):
        assert fused(x, k)[1] == TEXTS[name](k)
    assert len(launches) == 6


def test_the_sign_of_a_zero_is_seen(device, launches):
    fused, x = tt.fuse(lambda x, zero: T(x / zero), strict=True), torch.ones(24, 40, device=device)
    assert [fused(x, zero).max().item() for zero in (0.0, -0.0, 0.0)] == [math.inf, -math.inf, math.inf]
    assert len(launches) == 3


READERS_OF_A_SIGN = {
    "copysign": lambda zero, other: math.copysign(1, zero),
    "atan2": lambda zero, other: math.atan2(zero, -1),
    "text": lambda zero, other: len(str(zero)),
    "of a product": lambda zero, other: math.copysign(1, zero * other),
}


@pytest.mark.parametrize("name", READERS_OF_A_SIGN)
def test_the_sign_of_a_zero_is_seen_in_a_number_that_changes(name, device, launches):
    def function(x, zero, other):
        return T(x * READERS_OF_A_SIGN[name](zero, other))

    fused, x = tt.fuse(function), torch.randn(24, 40, device=device)
    calls = [(1.0, 1.0), (2.0, 2.0), (0.0, 3.0), (-0.0, 3.0), (0.0, -3.0), (0.0, 3.0)]
    for numbers in calls:
        torch.testing.assert_close(fused(x, *numbers), function(x, *numbers))
    assert len(launches) == len(calls)
