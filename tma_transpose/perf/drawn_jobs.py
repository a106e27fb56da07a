"""Layout jobs drawn at random. Each is spelt as its steps, such as `pad:2:1:3+roll:3:5+scale`, which name its op."""

import random
import re
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SPELLING = re.compile(r"[a-z_]+(:-?\d+)*(\+[a-z_]+(:-?\d+)*)*")
TENSOR_BYTES = 60e6
Other = Callable[[list[int]], Tensor]  # gives the next input, which has that shape


def _along(x: Tensor, axis: int, cut: slice) -> Tensor:
    return x.movedim(axis, 0)[cut].movedim(0, axis)


def _join(x: Tensor, other: Other, axis: int, *lengths: int) -> Tensor:
    return torch.cat([x, *(other([*x.shape[:axis], length, *x.shape[axis + 1 :]]) for length in lengths)], axis)


# Each takes the tensor so far, the source of further inputs, and its numbers, of which the first is an axis.
STEPS: dict[str, Callable[..., Tensor]] = {
    "pad": lambda x, _, axis, before, after: functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (before, after)),
    "roll": lambda x, _, axis, shift: x.roll(shift, axis),
    "flip": lambda x, _, axis: x.flip(axis),
    "repeat": lambda x, _, axis, times: x.repeat([times if own == axis else 1 for own in range(x.dim())]),
    "interleave": lambda x, _, axis, times: x.repeat_interleave(times, axis),
    "stack": lambda x, other, axis, count: torch.stack([x, *(other(list(x.shape)) for _ in range(count - 1))], axis),
    "join": _join,
    "step": lambda x, _, axis, start, step: _along(x, axis, slice(start, None, step)),
    "difference": lambda x, _, axis: _along(x, axis, slice(1, None)) - _along(x, axis, slice(-1)),
    "affine": lambda x, _: x * 3 + 1,
    "residual": lambda x, other: (x + other(list(x.shape))).relu(),
}


def is_drawn(op: str) -> bool:
    return ":" in op and bool(SPELLING.fullmatch(op)) and all(name in STEPS for name, _ in _steps_of(op))


def _steps_of(op: str) -> list[tuple[str, list[int]]]:
    return [(name, list(map(int, numbers))) for name, *numbers in (step.split(":") for step in op.split("+"))]


def job_of(op: str) -> tuple[Callable[..., list[Tensor]], Callable[[Tensor], list[list[int]]]]:
    """Its function, and what gives the shapes of its other inputs from the first."""
    steps = _steps_of(op)

    def applied(x: Tensor, other: Other) -> Tensor:
        for name, numbers in steps:
            x = STEPS[name](x, other, *numbers)
        return x

    def function(permuted: Any, x: Tensor, *others: Tensor) -> list[Tensor]:
        left = list(others)
        return [permuted(applied(x, lambda _: left.pop(0)))]

    def shapes(x: Tensor) -> list[list[int]]:
        found: list[list[int]] = []

        def other(shape: list[int]) -> Tensor:
            found.append(shape)
            return torch.empty(shape, dtype=x.dtype, device="meta")

        applied(x.to("meta"), other)
        return found

    return function, shapes


def draw_job(generator: random.Random, shape: list[int] | None = None) -> tuple[list[int], list[int], str, str]:
    """Its shape, its permutation, its dtype and its op. It is one or two moves, and sometimes arithmetic."""
    dtype = generator.choice(["uint8", "float16", "bfloat16", "float32"])
    shape = shape or _draw_shape(generator, TENSOR_BYTES / getattr(torch, dtype).itemsize)
    x, steps = torch.empty(shape, device="meta"), list[str]()
    for _ in range(generator.randint(1, 2)):
        name, numbers = _draw_move(generator, list(x.shape))
        x = STEPS[name](x, lambda sizes: torch.empty(sizes, device="meta"), *numbers)
        steps.append(":".join(map(str, [name, *numbers])))
    steps += generator.choice([[], [], [], [], ["affine"], ["residual"]])
    dims = list(range(x.dim()))
    if generator.random() < 0.75 or all(step.startswith("step") for step in steps):
        kept = len(dims) > 2  # the batch stays in front
        while dims == sorted(dims):
            dims[kept:] = generator.sample(dims[kept:], len(dims) - kept)
    return shape, dims, dtype, "+".join(steps)


def _draw_shape(generator: random.Random, elements: float) -> list[int]:
    """As images or attention heads are. The batch takes what is left."""
    pick = generator.choice
    while True:
        side = pick([7, 14, 28, 32, 37, 56, 64, 75, 112, 128, 224, 299, 512])
        channels, image = pick([3, 3, 16, 64, 96, 256, 320]), [side, pick([side, side, side * 4 // 3])]
        heads = [pick([8, 12, 16, 32]), pick([197, 577, 1024, 1500, 2048, 4095])]
        inner = pick([[channels, *image], [*image, channels], [*generator.sample(heads, 2), pick([64, 80, 128])]])
        if (batch := round(elements / prod(inner))) > 1:
            return [batch, *inner]


def _draw_move(generator: random.Random, shape: list[int]) -> tuple[str, list[int]]:
    pick, axis = generator.choice, generator.choice([axis for axis, size in enumerate(shape) if size > 1])
    size = shape[axis]
    moves = [
        ("pad", [axis, pick([0, 1, 1, 2, 3, 8]), pick([1, 1, 2, 5, 8])]),
        ("roll", [axis, pick([1, -1, size // 2, generator.randrange(1, size)])]),
        ("flip", [axis]),
        (pick(["repeat", "interleave"]), [axis, pick([2, 2, 3])]),
        ("stack", [generator.randint(0, len(shape)), pick([2, 2, 3, 4])]),
        ("join", [axis, *(generator.randint(1, size) for _ in range(pick([1, 1, 2, 3])))]),
        ("step", [axis, pick([0, 1]) if size > 3 else 0, pick([2, 2, 3]) if size > 3 else 2]),
        ("difference", [axis]),
    ]
    return pick(moves if size > 2 else moves[:-2])
