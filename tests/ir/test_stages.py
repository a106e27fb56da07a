"""Joining stages, and finding runs in them, against following each position by itself."""

import random
from math import prod

import numpy as np

from tma_transpose.ir.stages import joined, reading, run_step, writing


def follow(chain, position):
    for stage in chain:
        rest, position = position - stage.origin, stage.start
        for size, weight, stride in stage.digits:
            digit, rest = divmod(rest, weight)
            if not 0 <= digit < size:
                assert stage.is_partial
                return None
            position += digit * stride
    return position


def random_view(generator, count):
    sizes = []
    while count > 1:
        sizes.append(generator.choice([n for n in range(2, count + 1) if count % n == 0]))
        count //= sizes[-1]
    view = np.arange(prod(sizes), dtype=np.int64).reshape(sizes or [1])
    view = view.transpose(generator.sample(range(view.ndim), view.ndim)) if generator.random() < 0.5 else view
    cuts = [np.s_[:]] * 5 + [np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1]]
    view = view[tuple(generator.choice(cuts) if size > 1 else np.s_[:] for size in view.shape)]
    return view.shape, [stride // 8 for stride in view.strides], int(view.flat[0])


def random_chains(count):
    generator = random.Random(0)
    for _ in range(count):
        length, stages = generator.choice([24, 64, 96, 128]), []
        for is_written in [*(generator.random() < 0.3 for _ in range(generator.randint(1, 3))), False]:
            wider = length * generator.choice([1, 2, 4])
            views = (random_view(generator, wider) for _ in range(30 * is_written))
            if view := next((v for v in views if prod(v[0]) == length and min(v[1]) > 0), None):
                length, stages = wider, [writing(*view), *stages]
            else:
                view = random_view(generator, length)
                length, stages = prod(view[0]), [reading(*view), *stages]
        yield stages, [follow(stages, position) for position in range(length)]


def test_joined_stages_lead_to_the_same_places():
    lengths = []
    for stages, places in random_chains(2000):
        chain = joined(stages)
        assert places == [chain and follow(chain, position) for position in range(len(places))]
        lengths.append(len(chain or ()))
    assert {0, 1, 2, 3} <= set(lengths) and lengths.count(1) > 800


def test_a_run_lies_inside_whole_and_aligned_or_not_at_all():
    steps = set()
    for stages, places in random_chains(2000):
        if len(places) % 4 == 0 and (found := run_step(stages, [(len(places) // 4, 4)], 1, 4)):
            step, unit = found
            for run in (places[start : start + 4] for start in range(0, len(places), 4)):
                if run != [None] * 4:
                    assert run == [run[0] + step * n for n in range(4)] and np.gcd(min(run), unit) == unit
            steps.add(step)
    assert {1, -1, 2} <= steps


def test_rows_that_lie_before_an_inner_part_are_outside():
    second_halves = writing((6, 8), (16, 1), 8)
    assert joined([reading((6, 8), (16, 1)), second_halves]) is None
    assert joined([reading((6, 8), (16, 1), 8), second_halves]) == (reading((48,), (1,)),)
