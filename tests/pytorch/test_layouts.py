"""The strides that a recording gives a result are eager's, also for views whose axes overlap or have size 1."""

import random

import pytest
import torch
from support import FIRST_SEED
from torch.nn import functional as F

from tma_transpose.pytorch.fusing.recording.miniatures import layout_of


def awkward_view(generator):
    rank = generator.choice([3, 4, 4, 4, 5])
    shape = [generator.choice([1, 2, 3, 4, 5, 7]) for _ in range(rank)]
    order = generator.choice([range(rank), [0, *range(2, rank), 1], generator.sample(range(rank), rank)])
    x = torch.empty_permuted(shape, list(order)).zero_()
    for _ in range(generator.randint(0, 3)):
        dim = generator.randrange(x.dim())
        length = generator.randint(1, x.shape[dim])
        x = generator.choice(
            [
                x[(*[slice(None)] * dim, slice(0, None, generator.choice([2, 3])))],
                x.narrow(dim, 0, length),
                x.unfold(dim, length, generator.choice([1, 2])) if x.dim() < 5 else x,
                x.permute(generator.sample(range(x.dim()), x.dim())),
                x.narrow(dim, 0, 1).expand(x.shape),
            ]
        )
    return x


def test_strides_that_the_operands_do_not_share_are_not_copied():
    x, y = (torch.zeros(step, 3, 4)[::step].mT for step in (6, 7))
    assert layout_of(torch.add, x.shape, x, y).stride() == (x + y).stride() != (x + x).stride()


@pytest.mark.parametrize("part", range(4))
def test_drawn_views(part):
    for seed in range(FIRST_SEED + 400 * part, FIRST_SEED + 400 * (part + 1)):
        x = awkward_view(generator := random.Random(seed))
        shape = [generator.choice([size, size, size, 1]) for size in x.shape]
        y = torch.empty_permuted(shape, generator.sample(range(x.dim()), x.dim())).zero_()
        calls = [
            (torch.neg, x),
            (torch.empty_like, x),
            (torch.add, x, y),
            (torch.add, y, x),
            (torch.flip, x, [0]),
            (torch.cat, [x, x], 1),
            (torch.stack, [x, x], 1),
            (torch.constant_pad_nd, x, [1, 1]),
            (F.interpolate, x, [2] * (x.dim() - 2)),
        ]
        for op, *args in calls:
            expected = op(*args)
            assert layout_of(op, expected.shape, *args).stride() == expected.stride(), (seed, op, x.shape, x.stride())
