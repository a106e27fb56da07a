"""Joining stages, and finding their windows, against following each position by itself."""

import random
from math import gcd, prod

import numpy as np

from tma_transpose.ir.following import window_of
from tma_transpose.ir.stages import folding, joined, reading, writing


def follow(chain, position):
    for stage in chain:
        rest, position = position - stage.origin, stage.start
        for place, (size, weight, stride) in enumerate(stage.digits):
            digit, rest = divmod(rest, weight)
            if not 0 <= digit < size:
                assert stage.is_partial
                return None
            if stage.fold and stage.fold.place == place:
                _, before, own, slope = stage.fold
                digit = np.pad(np.arange(own), (before, size), "edge" if slope == 1 else "reflect")[digit]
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
            if generator.random() < 0.1 and (sizes := random_view(generator, length)[0]) and prod(sizes) == length:
                size = sizes[axis := generator.randrange(len(sizes))]
                before, after = generator.randrange(size), generator.randrange(size)
                stages = [folding(sizes, axis, before, after, generator.choice([1, 2])), *stages]
                length = length // size * (before + size + after)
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


def places_in(window, sizes):
    indices = list(np.indices(sizes).reshape(len(sizes), -1))

    def value(form):
        return sum(
            (factor * index for factor, index in zip(form.factors, indices, strict=False)), form.start + 0 * indices[0]
        )

    for form, divisor in window.derived:
        indices.append(value(form) // divisor if divisor else np.maximum(value(form), 0))
    is_inside = np.all(
        [indices[0] >= 0, *((value(form) >= 0) & (value(form) < size) for form, size in window.bounds)], 0
    )
    assert all((value(form)[is_inside] >= 0).all() for form, divisor in window.derived if divisor)
    return np.where(is_inside, value(window.address), None).tolist()


def random_windows(count):
    generator = random.Random(1)
    for stages, places in random_chains(count):
        sizes = [size for size, _, _ in stages[0].digits] if generator.random() < 0.7 else [len(places)]
        sizes = sizes if prod(sizes) == len(places) else [len(places)]
        yield window_of(generator.choice([stages, joined(stages) or stages]), sizes), sizes, places


def test_a_window_leads_to_the_same_places():
    kinds = []
    for window, sizes, places in random_windows(4000):
        assert places == (places_in(window, sizes) if window else [None] * len(places))
        assert not window or all(place < window.span for place in places if place)
        kinds.append(window and (bool(window.bounds), *sorted({bool(divisor) for _, divisor in window.derived})))
    assert {None, (False,), (True,), (True, True), (False, False), (True, False, True)} <= set(kinds)


def test_a_vector_lies_inside_whole_and_aligned_or_not_at_all():
    lengths = set()
    for window, sizes, places in random_windows(4000):
        if window and abs(length := window.vector(len(sizes) - 1, gcd(sizes[-1], 4))) > 1:
            for run in np.reshape(places, (-1, abs(length))).tolist():
                if any(place is not None for place in run):
                    assert run == list(range(run[0], run[0] + length, length // abs(length))) and min(run) % length == 0
            lengths.add(length)
    assert lengths == {2, 4, -2, -4}


def test_a_pad_is_bounds_and_a_roll_divides_only_its_own_axis():
    padded = window_of([reading((6, 9), (9, 1)), writing((4, 7), (9, 1), 10), reading((4, 7), (1, 4))], (6, 9))
    assert (padded.derived, padded.bounds) == ((), ((((1, 0), -1), 4), (((0, 1), -1), 7)))
    rolled = window_of([reading((6, 9), (9, 1), 18), reading((2, 54), (0, 1))], (6, 9))
    assert (rolled.derived, rolled.bounds) == (((((1, 0, 0), 2), 6),), ())


def test_rows_that_lie_before_an_inner_part_are_outside():
    second_halves = writing((6, 8), (16, 1), 8)
    assert joined([reading((6, 8), (16, 1)), second_halves]) is None
    assert joined([reading((6, 8), (16, 1), 8), second_halves]) == (reading((48,), (1,)),)
