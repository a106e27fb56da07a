"""Joins of up to 512 tensors, which one kernel reads through a table."""

import pytest
import torch
from quantizing import assert_same, reference
from support import Guarded, T, assert_identical
from torch.nn import functional as F

import tma_transpose as tt

METHODS = [tt.TransposeParams(method=method) for method in ("registers", "runs")]


def tensors(shapes, device, dtype=torch.bfloat16):
    """Each amid poison."""
    return [Guarded(shape, dtype, device).tensor.copy_(torch.randint(-99, 99, shape)) for shape in shapes]


def tables_of(plan):
    return [len(o.window.table.members) for o in plan.problem.inputs if o.window and o.window.table]


# The function, the shape of part n, and how many tables it reads.
JOINS = {
    "a stack": (lambda xs: T(torch.stack(xs)), lambda n: (12, 24), 1),
    "a stack of transposes": (lambda xs: torch.stack([x.T for x in xs]), lambda n: (9, 16), 1),
    "an inner stack": (lambda xs: torch.stack(xs, -1), lambda n: (5, 16), 1),
    "equal columns": (lambda xs: T(torch.cat(xs, 1)), lambda n: (24, 8), 1),
    "uneven rows": (lambda xs: T(torch.cat([x[1:] for x in xs])), lambda n: (1 + n % 5, 24), 1),
    "uneven columns": (lambda xs: T(torch.cat(xs, 1)), lambda n: (11, 1 + n % 7), 1),
    "uneven heads": (lambda xs: torch.cat(xs, 1).transpose(1, 2).contiguous(), lambda n: (2, 1 + n % 3, 3, 8), 1),
    "flat tensors": (lambda xs: torch.cat([x.flatten() for x in xs]).float(), lambda n: (3, 1 + n), 1),
    "a bucket": (
        lambda xs: torch.cat([(x.float() * x / xs[0][0, 0]).flatten() + 1 for x in xs[1:]]),
        lambda n: (3, 1 + n),
        1,
    ),
    "one element": (lambda xs: torch.cat(xs)[-2, 1] + 1, lambda n: (1 + n % 3, 4), 1),
    "slices": (lambda xs: T(torch.stack([x[n % 3 :][:4, ::2] for n, x in enumerate(xs)])), lambda n: (7, 32), 1),
    "arithmetic": (lambda xs: torch.stack([(x * x[0] + xs[0]).T * 2 for x in xs[1:]]), lambda n: (8, 16), 2),
    "padded parts": (lambda xs: T(torch.cat([F.pad(x.flip(0), (1, 2), value=3) for x in xs])), lambda n: (4, 8), 1),
    "a padded stack": (lambda xs: T(F.pad(torch.stack(xs), (0, 0, 1, 0, 40, 3)).flip(0)), lambda n: (7, 8), 1),
    "a rolled join": (lambda xs: T(F.pad(torch.cat(xs, 1).roll(5, 1), (3, 9))), lambda n: (8, 8 + n % 2 * 8), 1),
}


@pytest.mark.parametrize("params", METHODS, ids=lambda params: params.method)
@pytest.mark.parametrize("name", JOINS)
def test_a_long_join_is_one_kernel(name, params, device, launches):
    function, shape_of, tables = JOINS[name]
    inputs = tensors(map(shape_of, range(21)), device)
    assert_identical(tt.fuse(function, params, strict=True)(inputs), function(inputs))
    assert len(launches) == 1 and len(tables_of(launches[0])) == tables


@pytest.mark.long
@pytest.mark.parametrize("name", ["a stack", "uneven columns"])
def test_512_tensors_and_their_gradients(name, device, launches):
    function, shape_of, _ = JOINS[name]
    inputs = [torch.randn(shape_of(n), device=device, requires_grad=True) for n in range(512)]
    found, expected = tt.fuse(function, strict=True)(inputs), function(inputs)
    assert_identical(found.detach(), expected.detach())
    weights = torch.randn_like(found)
    for pair in zip(*(torch.autograd.grad(result, inputs, weights) for result in (found, expected)), strict=True):
        assert torch.equal(*pair)
    assert tables_of(launches[0]) == [512]


@pytest.mark.long
@pytest.mark.parametrize("name", ["a stack of transposes", "equal columns", "uneven rows", "uneven columns"])
def test_a_long_join_before_quantize(name, device, launches):
    function, shape_of, _ = JOINS[name]
    inputs = tensors(map(shape_of, range(70)), device)
    found = tt.fuse(lambda xs: tt.quantize(function(xs), (1, 128)), strict=True)(inputs)
    assert_same(found, reference(function(inputs), (1, 128)))
    assert len(launches) == 1 and tables_of(launches[0])


def test_one_element_of_a_join_broadcasts(device, launches):
    def function(xs):
        return T(xs[0] * torch.stack(xs)[7, 1, 2])

    inputs = tensors([(8, 16)] * 9, device)
    assert_identical(tt.fuse(function, strict=True)(inputs), function(inputs))
    assert [tables_of(plan) for plan in launches] == [[9]]


def test_parts_that_are_unlike_are_stored_first(device, launches):
    def function(xs):
        return T(torch.cat([(x * n, x.T, x.float(), x[1:])[n % 4] for n, x in enumerate(xs)]))

    inputs = tensors([(8, 8)] * 72, device)
    assert_identical(tt.fuse(function, strict=True)(inputs), function(inputs))
    assert len(launches) <= 4 and tables_of(launches[-1]) == [72]


def test_parts_of_any_length_are_not_taken_for_reshapes_of_each_other(device, launches):
    inputs = tensors([(3, 2 + n) for n in range(10)], device)
    for part in (lambda x: (x * 2).T.flatten(), lambda x: (x * x[0]).flatten(), lambda x: (-x).flatten().flip(0)):
        launches.clear()
        fused = tt.fuse(lambda xs, part: torch.cat(list(map(part, xs))), strict=True)
        assert_identical(fused(inputs, part), torch.cat(list(map(part, inputs))))
        assert [tables_of(plan) for plan in launches] == [[]]


def test_the_gradient_of_a_weight_that_many_parts_share_is_fused(device, launches):
    def function(xs, weight):
        return T(torch.stack([x * weight for x in xs]))

    inputs, weight = tensors([(2, 8)] * 130, device, torch.float32), torch.ones(8, device=device, requires_grad=True)
    found, expected = tt.fuse(function, strict=True)(inputs, weight), function(inputs, weight)
    launches.clear()
    assert torch.equal(*(torch.autograd.grad(result.sum(), weight)[0] for result in (found, expected)))
    assert launches


def test_each_call_reads_its_own_tensors_at_their_own_lengths_and_alignments(device, launches):
    fused = tt.fuse(function := JOINS["uneven rows"][0], strict=True)
    for step in range(6):
        lengths = [2 + (n * step) % 7 + (n == 3) for n in range(10)]
        inputs = [torch.randn(length * 24 + 1, device=device)[step // 5 :][: length * 24] for length in lengths]
        inputs = [x.view(-1, 24) for x in inputs]
        assert_identical(fused(inputs), function(inputs))
    assert [tables_of(plan) for plan in launches] == [[10]] * 6


def test_a_stack_may_overwrite_the_tensor_that_its_parts_lie_in(device, launches):
    def function(x):
        x.copy_(torch.stack(x.unbind()[::-1]).mT)

    x = torch.randn(12, 40, 40, device=device)
    expected = T(x.flip(0))
    tt.fuse(function, strict=True)(x)
    assert_identical(x, expected)
    assert tables_of(launches[0]) == [12]


def test_a_saved_stack_gives_eagers_gradients_when_its_parts_change(device, launches):
    def function(xs, weight):
        return T(torch.stack([x.sin() for x in xs]) * weight)

    inputs, weight = tensors([(8, 16)] * 12, device, torch.float32), torch.randn(16, device=device, requires_grad=True)
    results = tt.fuse(function, strict=True)(inputs, weight), function(inputs, weight)
    inputs[5].zero_()
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), weight) for result in results))
    assert tables_of(launches[0]) == [12]
