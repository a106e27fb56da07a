"""A join of equal parts is stored piece by piece, with no masks, and with eager's values and strides."""

import random

import pytest
import torch
from support import FIRST_SEED, T, assert_identical, meta, plan_of
from torch.nn import functional as F

import tma_transpose as tt


def rope(x):
    x, angles = x.transpose(1, 2), x[0, :, 0]
    low, high = x.chunk(2, -1)
    return (x * angles + torch.cat([-high, low], -1) * angles.abs()).contiguous()


def rope_by_halves(x):
    low, high = x.chunk(2, -1)
    return torch.cat([low * 2 - high, high * 2 + low], -1)


# Each with how many pieces its result has.
JOINS = {
    "rope": (rope, 2),
    "rope by halves": (rope_by_halves, 2),
    "a transpose of four parts": (lambda x: T(torch.cat([x, -x, x + 1, x * 2], 3)), 4),
    "a stack": (lambda x: torch.stack(x.unbind(2)), 3),
    "parts in two layouts": (lambda x: torch.cat([x[0, :, 0, :16], x[1, :, 0, :16].T], 1), 2),
    "rows that end off a vector": (lambda x: T(torch.cat([x[0, :10, 0], x[1, :10, 0]])), 2),
    "a pad as long as the tensor": (lambda x: F.pad(x, (64, 0), value=3), 2),
    "unequal parts": (lambda x: torch.cat([x, x[..., :48]], -1), 1),
    "interleaved parts": (lambda x: torch.stack([x, -x], -1), 1),
    "joins along two axes": (lambda x: torch.cat([torch.cat([x, -x], 1), torch.cat([x * 2, x], 1)], 3), 1),
}


def small_integers(shape, dtype, device):
    return torch.randint(1, 6, shape, device=device).to(dtype)


@pytest.mark.parametrize("name", JOINS)
def test_it_is_one_kernel_with_an_output_for_each_piece(name, device, launches):
    function, pieces = JOINS[name]
    x = small_integers((2, 16, 3, 64), torch.float32, device)
    assert_identical(tt.fuse(function, strict=True)(x), function(x))
    (plan,) = launches
    assert len(plan.problem.outputs) == pieces
    assert any(operand.stages for operand in plan.problem.inputs) == (pieces == 1)


def test_each_of_two_results_gets_its_own_pieces(device, launches):
    q, k = small_integers((2, 2, 16, 3, 64), torch.bfloat16, device)
    found = tt.fuse(lambda q, k: (rope(q), rope(k)), strict=True)(q, k)
    assert all(map(torch.equal, found, (rope(q), rope(k))))
    assert [operand.position for operand in launches[0].problem.outputs] == [0, 0, 1, 1]


def test_rope_reads_each_half_once_and_stays_in_registers():
    plan = plan_of(rope_by_halves, [meta(4, 1024, 16, 128, dtype=torch.bfloat16)])
    assert (len(plan.problem.inputs), plan.params.method) == (2, "registers")


def test_a_join_of_channels_last_tensors_has_pieces():
    parts = [meta(2, 16, 5, 7).contiguous(memory_format=torch.channels_last) for _ in range(2)]
    assert len(plan_of(lambda a, b: torch.cat([a, b], 1), parts).problem.outputs) == 2


@pytest.mark.parametrize(
    ("function", "shape", "method"),
    [
        (lambda x, c: torch.stack([x + c, x * c]), (20000, 2, 40), "runs"),
        (lambda x, c: torch.cat([x[..., ::2, ::2], -x[..., ::2, ::2]], 1), (64, 256, 7, 7), "registers"),
    ],
)
def test_pieces_that_are_tiny_matrices_are_not_refused(function, shape, method):
    plan = plan_of(function, [meta(*shape, dtype=torch.half), meta(2, 1, dtype=torch.half)])
    assert (len(plan.problem.outputs), plan.params.method) == (2, method)


def test_pieces_that_would_take_too_many_tensors_keep_their_masks():
    def function(*tensors):
        return sum(tensors[8:], torch.cat(tensors[:8], 1))

    plans = (plan_of(function, [meta(64, width) for width in [32] * 8 + [256] * added]) for added in (2, 3))
    assert [len(plan.problem.outputs) for plan in plans] == [8, 1]


def random_join(generator):
    """Its parts lie in any order, and it is reshaped, permuted or added to afterwards."""
    rank = generator.randint(1, 4)
    shape = [generator.choice([2, 3, 5, 8, 12, 16, 33, 64][: 12 - 2 * rank]) for _ in range(rank)]
    join, dim, count = generator.choice([torch.cat, torch.stack]), generator.randrange(rank), generator.randint(2, 5)
    orders = [generator.sample(range(rank), rank) for _ in range(generator.randint(1, 2))]
    ending, seed = generator.choice(["as it is", "flat", "permuted", "added to"]), generator.random()
    dims = random.Random(seed).sample(range(axes := rank + (join is torch.stack)), axes)

    def inputs(dtype, device):
        layouts = (generator.choice(orders) for _ in range(count))
        empty = (torch.empty_permuted(shape, order, dtype=dtype, device=device) for order in layouts)
        return [x.copy_(small_integers(shape, dtype, device)) for x in empty]

    def function(*parts):
        joined = join([parts[0] * parts[1], *parts[1:]], dim)
        if ending == "as it is":
            return joined
        permuted = joined.permute(dims)
        if ending == "added to":
            return permuted + parts[0].flatten()[0]
        return permuted.flatten() if ending == "flat" else permuted.contiguous()

    return function, inputs


@pytest.mark.parametrize("part", range(2))
def test_random_joins(part, device, launches):
    count = 200 if device == "cuda" else 25
    for seed in range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count):
        function, inputs = random_join(generator := random.Random(seed))
        tensors = inputs(generator.choice([torch.uint8, torch.bfloat16, torch.float32, torch.float64]), device)
        assert_identical(tt.fuse(function, strict=True)(*tensors), function(*tensors))
    assert sum(len(plan.problem.outputs) > 1 for plan in launches) >= count // 4
