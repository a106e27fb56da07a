"""Chooses, validates and compiles once for a class of shapes.

A class is the shapes of about one size and alignment that take the same branches through the analysis, the plan and the
validators. Its first shape is planned as any other, and the rest keep its parameters. When a similar one comes, that
planning is written down by `symbols.replay`.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from math import gcd
from typing import Any

import torch

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.symbols import replay
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planner import plan_like
from tma_transpose.planning.params import TransposeParams
from tma_transpose.runtime import launch
from tma_transpose.runtime.call import Call, Measures
from tma_transpose.runtime.changing_lengths import ChangingLengths
from tma_transpose.runtime.stored_classes import Shelf, StoredClass

# Classes are filed by the power of two below each size, and by what each size and stride shares with this number.
# So their parameters suit all their shapes. Whether they are legal, the guards decide.
FILED_DIVISOR = 32
REMEMBERED_CLASSES = 4096  # one axis of every length up to 4,000 takes as many as 400

Analyze = Callable[..., Analysis]  # takes the tensors, and then settings
Tensors = Sequence[tuple[Any, ...] | None]  # each has sizes and strides, and then whatever a class is to share
_collecting: dict[object, list["ShapeClass"]] = {}  # for all threads, since a backward pass runs in its own


class ShapeClass:
    def __init__(
        self, first: Call, analyze: Analyze, tensors: Tensors, settings: Sequence[Hashable], numbers: list[int]
    ) -> None:
        self.first, self.numbers = first, numbers
        self._analyze, self._tensors, self._settings = analyze, tensors, settings
        self.measures_of: Callable[..., Measures | None] = self._replay_first
        for collected in tuple(_collecting.values()):
            collected.append(self)

    def _replay_first(self, *numbers: int) -> Measures | None:
        """A shape that never has a neighbour never pays for this."""
        self.measures_of = replay(self._plan, self.numbers)
        return self.measures_of(*numbers)

    def _plan(self, *numbers: int) -> Measures:
        remaining = iter(numbers)
        analysis = self._analyze(*(key and _refilled(key, remaining) for key in self._tensors), *self._settings)
        return self.first.measures_for(analysis, plan_like(analysis.problem, self.first.plan))


class ShapeClasses:
    """With `is_stored`, the settings of its calls must print alike in every process."""

    def __init__(self, params: TransposeParams | None = None, is_stored: bool = False) -> None:
        self.params, self._is_stored = params, is_stored
        self._files: dict[Hashable, tuple[ShapeClass, ...]] = {}  # the newest first
        self._labels: deque[Hashable] = deque()  # one for each class, the oldest first
        self._lengths = ChangingLengths()
        self._lock = threading.Lock()

    def call_for(
        self,
        device: torch.device,
        analyze: Analyze,
        tensors: Tensors,
        *settings: Hashable,
        renderer: Renderer = OWN_RENDERER,
    ) -> Call:
        """As a new Call of `analyze(*tensors, *settings)`."""
        numbers: list[int] = []
        label: list[Any] = [device, analyze, settings, renderer.options]
        for key in tensors:
            if key is not None:
                numbers += (*key[0], *key[1])
                label += map(int.bit_length, key[0])
            label.append(key and key[2:])
        file = (*label, *map(gcd, numbers, repeat(FILED_DIVISOR)))
        for known in self._files.get(file, ()):
            if known.numbers == numbers:
                return known.first
            if measures := known.measures_of(*numbers):
                return known.first.resized(measures)
        # Two threads that add the same class share one compilation.
        analysis = analyze(*tensors, *settings)
        shelf = self._shelf_for(analysis, device, file)
        for stored in shelf.classes if shelf else ():
            if measures := (replayed := stored.replayed)(*numbers):
                first = Call(stored.analysis, device, renderer=renderer, plan=stored.plan)
                (known := ShapeClass(first, analyze, tensors, settings, stored.numbers)).measures_of = replayed
                self._add(file, known, analysis)
                return first.resized(measures)
        problem, compiled = self._lengths.marked(analysis.problem)
        first = Call(replace(analysis, problem=problem), device, self.params, renderer, compiled)
        self._add(file, new := ShapeClass(first, analyze, tensors, settings, numbers), analysis)
        if shelf and new.measures_of(*numbers):
            shelf.add(StoredClass.of(analysis, first.plan, numbers, new.measures_of))
        return first

    def _shelf_for(self, analysis: Analysis, device: torch.device, file: tuple[Any, ...]) -> Shelf | None:
        """Only for a length that changes, so that a fixed shape gets its own best plan whatever ran before."""
        if not self._is_stored or (axis := self._lengths.key_of(analysis.problem)) is None:
            return None
        _, analyze, *rest = file
        return Shelf(launch.gpu_of(device), analyze.__module__, analyze.__name__, self.params, axis, rest)

    def _add(self, file: Hashable, new: ShapeClass, analysis: Analysis) -> None:
        self._lengths.note(analysis.problem, new.first.plan)
        with self._lock:
            self._files[file] = new, *self._files.get(file, ())
            self._labels.append(file)
            if len(self._labels) > REMEMBERED_CLASSES:
                oldest = self._labels.popleft()
                if rest := self._files.pop(oldest)[:-1]:
                    self._files[oldest] = rest


@contextlib.contextmanager
def replaying_new_classes() -> Iterator[None]:
    """At the end, so that no later shape waits for it."""
    collected = _collecting.setdefault(token := object(), [])
    try:
        yield
    finally:
        del _collecting[token]
    for new in collected:
        new.measures_of(*new.numbers)


def _refilled(key: tuple[Any, ...], numbers: Iterator[int]) -> tuple[Any, ...]:
    return tuple(islice(numbers, len(key[0]))), tuple(islice(numbers, len(key[1]))), *key[2:]
