"""A replay gives its function's result, or None."""

import random
from itertools import product

import pytest

from tma_transpose.ir.symbols import gcd, replay

FUNCTIONS = {
    "arithmetic": lambda a, b, c: (a + b * 3 - c, 7 - a, -b, a * 0, b * 1, 0 - c, 0 + a, a - a, (1 * c, 1 * (a * 1))),
    "division": lambda a, b, c: (*divmod(a, b), *divmod(9, c), a // 1, a % 1, 0 // b, c // c, 1 // c, 0 % c),
    "order": lambda a, b, c: (*sorted((a, b, c)), a <= 2, b >= c, c > 2, abs(a - b), max(a, 1)),
    "equality": lambda a, b, c: (a + c if a == b else b - c, c * b if c != 2 else c * a, a in (b, c), bool(b)),
    "gcd": lambda a, b, c: (gcd(a, b), gcd(a, 4) * c, gcd(a, 0), gcd(c, c), gcd(b, 3, 2), gcd(a * 2, b, 6)),
    "floats": lambda a, b, c: (int(2.5 * a / b + 0.7), a / 2 * 2 == a, (a / 1) // 1 < 1.5, int(0 * (c / 4)), int(c)),
    "bits": lambda a, b, c: (a.bit_length() + b, (c - 1).bit_length()),
    "an index": lambda a, b, c: (len(range(a)) + b, (5, 6, 7)[c % 3]),
    "a hash": lambda a, b, c: (len({a, b}), c),
}


def outcome(function, numbers):
    try:
        return function(*numbers)
    except ZeroDivisionError:
        return None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_is_right_wherever_it_answers(name):
    function, points = FUNCTIONS[name], list(product(range(-2, 7), repeat=3))
    seeds = random.Random(0).sample([point for point in points if outcome(function, point)], 60)
    others = 0
    for seed in seeds:
        replayed = replay(function, seed)
        answers = {point: found for point in points if (found := replayed(*point)) is not None}
        assert seed in answers and answers == {point: outcome(function, point) for point in answers}
        others += len(answers) - 1
    assert others > len(seeds)


def test_what_it_cannot_follow_is_an_error_and_no_guess():
    with pytest.raises(TypeError):
        replay(lambda a: (a << 1,), [3])
