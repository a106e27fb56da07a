"""Makes a schedule runnable, and finds the schedule of a new shape with no new recording."""

import contextlib
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, islice, product
from typing import Any

import torch

from tma_transpose.errors import CannotWrite, Unsupported
from tma_transpose.ir.symbols import replay
from tma_transpose.pytorch.fusing.recording.interpreting import PYTORCHS_ERRORS
from tma_transpose.pytorch.fusing.recording.numbers import Late
from tma_transpose.pytorch.fusing.recording.outline import Given
from tma_transpose.pytorch.fusing.recording.scheduling import Apply, Check, Launch, Schedule, Slot
from tma_transpose.pytorch.fusing.recording.symbolic import in_symbols, in_torch
from tma_transpose.pytorch.fusing.recording.trees import mapped
from tma_transpose.runtime.dispatcher_private import without_autocast
from tma_transpose.runtime.signature import bytes_of

logger = logging.getLogger("tma_transpose")

REMEMBERED_SHAPES = 256
MOST_GENERALIZATIONS = 12  # for one kind of call. Past that, its sizes reach code that takes no symbols.
RECORDING = threading.RLock()  # a recording may set the default dtype, and two threads must never share a stand-in

Key = tuple[Any, ...]  # descriptions of tensors, integers, Sizes, and constants of other types
Action = Callable[[list[Any]], None]  # it fills slots
Program = Callable[..., Any]
# From a launch to its kernel, which takes the `arguments` that it lists and gives its results.
Prepare = Callable[[Launch], Any]


def linked(schedule: Schedule, prepare: Prepare, link_other: Callable[[Any], Action] | None = None) -> Program:
    def link(step: Any) -> Action:
        if type(step) is Launch:
            return _launching(step, prepare(step))
        other: Any = {Apply: _applying, Check: _checking}.get(type(step), link_other)
        return other(step)  # type: ignore[no-any-return]

    steps, results = list(zip(map(link, schedule.steps), schedule.last_uses, strict=True)), schedule.results
    places = [result.index for result in results] if all(type(result) is Slot for result in results) else None
    spare = [None] * schedule.made

    def program(*inputs: Any) -> Any:
        slots = [*inputs, *spare]
        for step, last_uses in steps:
            step(slots)
            for place in last_uses:
                slots[place] = None
        return _filled(results, slots) if places is None else [slots[place] for place in places]

    return program


def _filled(tree: Any, slots: Sequence[Any]) -> Any:
    return mapped(Slot, lambda slot: slots[slot.index], tree)


def _launching(launch: Launch, kernel: Any) -> Action:
    fixed, sources, results = list(kernel.arguments), launch.sources, [slot.index for slot in launch.results]
    tensors = [(at, sources[one.place].index) for at, one in enumerate(fixed) if type(one) is Given]
    late = [(at, sources[one.source.place].index, one.functions) for at, one in enumerate(fixed) if type(one) is Late]

    def step(slots: list[Any]) -> None:
        arguments = fixed.copy()
        for at, place in tensors:
            arguments[at] = slots[place]
        for at, place, functions in late:
            arguments[at] = reduce(_through, functions, slots[place])
        for at, result in enumerate(kernel(arguments)):
            slots[results[at]] = result

    return step


def _through(number: Any, function: Callable[[Any], Any]) -> Any:
    return function(number)


def _applying(call: Apply) -> Action:
    function, args, keywords, has_gradient, (result,) = *call[:2], dict(call.kwargs), *call[3:]
    is_view = getattr(function, "is_view", False) or function in (operator.getitem, torch.Tensor.detach)

    def view(slots: list[Any]) -> None:
        slots[result.index] = function(slots[args[0].index], *args[1:], **keywords)

    def other(slots: list[Any]) -> None:
        with without_autocast():  # whose casts were recorded
            slots[result.index] = function(*_filled(args, slots), **_filled(keywords, slots))

    def new(slots: list[Any]) -> None:
        slots[result.index] = function(*args, **keywords)

    def step(slots: list[Any]) -> None:
        if torch.is_grad_enabled() is has_gradient:
            return take(slots)
        with torch.set_grad_enabled(has_gradient):
            return take(slots)

    take = view if is_view else other
    return new if function is torch.empty_strided else step


def _checking(check: Check) -> Action:
    def step(slots: list[Any]) -> None:
        written, read = _filled(tuple(check), slots)
        if not torch.is_inference_mode_enabled() and any(x.is_inference() for x in written):
            raise CannotWrite("it writes into a tensor of inference mode")
        ours, others = ([bytes_of(x) for x in tensors if not x.is_meta] for tensors in (written, read))
        if any(a.start < b.stop and b.start < a.stop for a, b in (*combinations(ours, 2), *product(ours, others))):
            raise CannotWrite("it writes a tensor that shares memory with another of its inputs")

    return step


@dataclass
class _Kind:
    """The calls that differ only in their sizes, strides and integers."""

    first: list[int]
    changing: set[int] = field(default_factory=set)
    schedules: list[Callable[..., Schedule | None]] = field(default_factory=list)
    attempts: int = 0


class Programs(dict[Key, Program]):
    """Those of the last shapes. `refused` gives the program for a key that `record` or `link` has refused."""

    def __init__(
        self,
        record: Callable[[Key], Schedule],
        link: Callable[[Schedule, Key], Program],
        refused: Callable[[Exception], Program],
        refusals: tuple[type[Exception], ...],
    ) -> None:
        self._record, self._link, self._refused, self._refusals = record, link, refused, refusals
        self._kinds: dict[Key, _Kind] = {}
        self._lock = threading.Lock()

    def __missing__(self, key: Key) -> Program:
        try:
            program = self._program(key)
        except self._refusals as refusal:
            program = self._refused(refusal)
        self._remember(self, key, program)
        return program

    def _program(self, key: Key) -> Program:
        numbers, rest = _taken_apart(key)
        if (kind := self._kinds.get(rest)) is not None:
            for schedule_for in kind.schedules:
                if (schedule := schedule_for(*numbers)) is not None:
                    with contextlib.suppress(Unsupported):  # this shape's results may need more kernels
                        return self._link(schedule, key)
        with RECORDING:
            schedule = self._record(key)
            if kind is None:
                self._remember(self._kinds, rest, _Kind(numbers))
            elif kind.attempts < MOST_GENERALIZATIONS:
                self._generalize(kind, key, numbers, schedule)
        return self._link(schedule, key)

    def _generalize(self, kind: _Kind, key: Key, numbers: list[int], schedule: Schedule) -> None:
        """Records once more, with a symbol for each number that has ever changed."""
        kind.attempts += 1
        kind.changing |= {place for place, pair in enumerate(zip(numbers, kind.first, strict=True)) if len({*pair}) > 1}

        def record(*symbols: Any) -> Any:
            given = (in_torch(one) if place in kind.changing else int(one) for place, one in enumerate(symbols))
            return in_symbols(self._record(_put_together(key, given)))

        try:
            schedule_for = replay(record, numbers)
            if schedule_for(*numbers) == schedule:
                kind.schedules.append(schedule_for)
        except (Unsupported, TypeError, *PYTORCHS_ERRORS) as error:  # where PyTorch takes no symbol
            logger.debug("A fused function is recorded again for each new shape: %s", str(error))

    def _remember(self, known: dict[Key, Any], key: Key, value: Any) -> None:
        with self._lock:
            known[key] = value
            if len(known) > REMEMBERED_SHAPES:
                del known[next(iter(known))]


def _taken_apart(key: Key) -> tuple[list[int], Key]:
    numbers, rest = list[int](), list[Any]()
    for item in key:
        if (kind := type(item)) is tuple:
            signature = item[0]
            numbers += (*signature[0], *signature[1])
            rest += (len(signature[0]), *signature[2:], *item[1:])
        elif kind is int or kind is torch.Size:
            numbers += (item,) if kind is int else item
            rest.append(kind if kind is int else (len(item),))
        else:
            rest.append(item)
    return numbers, tuple(rest)


def _put_together(key: Key, numbers: Iterator[Any]) -> Key:
    def refilled(item: Any) -> Any:
        if type(item) is tuple:
            (sizes, strides, *facts), *flags = item
            return (tuple(islice(numbers, len(sizes))), tuple(islice(numbers, len(strides))), *facts), *flags
        if type(item) is torch.Size:
            return torch.Size(islice(numbers, len(item)))
        return next(numbers) if type(item) is int else item

    return tuple(map(refilled, key))
