"""Chooses, validates and compiles once for a class of shapes.

A class is the shapes that take the same branches through the analysis, the heuristics, the plan and the validators.
Its first shape is planned as any other. When a similar one comes, that planning is written down by `symbols.replay`.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, repeat
from math import gcd
from typing import Any

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.symbols import replay
from tma_transpose.planner import plan_like
from tma_transpose.runtime.call import Call, Measures
from tma_transpose.runtime.signature import Signature

# Classes are filed by the power of two below each size, and by what each size and stride shares with this number.
# That only makes them quick to find: the guards decide.
FILED_DIVISOR = 32
REMEMBERED_FILES = 1024
CLASSES_IN_A_FILE = 8

Analyze = Callable[..., Analysis]  # takes a signature or None for each tensor, and then settings
Tensors = Sequence[Signature | None]


class ShapeClass:
    def __init__(self, analyze: Analyze, tensors: Tensors, settings: Sequence[Hashable], numbers: list[int]) -> None:
        assert tensors[0] is not None
        self.first = Call(analyze(*tensors, *settings), tensors[0][3])
        self._analyze, self._tensors, self._settings, self._numbers = analyze, tensors, settings, numbers
        self.measures_of: Callable[..., Measures | None] = self._replay_first

    def _replay_first(self, *numbers: int) -> Measures | None:
        """A shape that never has a neighbour never pays for this."""
        self.measures_of = replay(self._plan, self._numbers)
        return self.measures_of(*numbers)

    def _plan(self, *numbers: int) -> Measures:
        remaining = iter(numbers)
        analysis = self._analyze(*(key and _refilled(key, remaining) for key in self._tensors), *self._settings)
        return self.first.measures_for(analysis, plan_like(analysis.problem, self.first.plan))


def call_for(analyze: Analyze, tensors: Tensors, *settings: Hashable) -> Call:
    """As `Call(analyze(*tensors, *settings), device)`. The first tensor names the device."""
    numbers: list[int] = []
    label: list[Any] = []
    for key in tensors:
        if key is not None:
            numbers += (*key[0], *key[1])
            label += map(int.bit_length, key[0])
        label.append(key and key[2:])
    classes = filed_classes(analyze, settings, *label, *map(gcd, numbers, repeat(FILED_DIVISOR)))
    for known in tuple(classes):  # another thread may add one. Two that add the same share one compilation.
        if measures := known.measures_of(*numbers):
            return known.first.resized(measures)
    classes.appendleft(new := ShapeClass(analyze, tensors, settings, numbers))
    return new.first


@lru_cache(REMEMBERED_FILES)
def filed_classes(*label: Hashable) -> deque[ShapeClass]:
    return deque(maxlen=CLASSES_IN_A_FILE)


def _refilled(key: Signature, numbers: Iterator[int]) -> tuple[Any, ...]:
    return tuple(islice(numbers, len(key[0]))), tuple(islice(numbers, len(key[1]))), *key[2:]
