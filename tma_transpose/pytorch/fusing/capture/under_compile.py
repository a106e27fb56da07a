"""Under the user's `torch.compile`, joins each cast of a fused function with the operations that lead to it.

The compiler keeps everything else, but it cannot fuse into an op of ours. So the cast's node in Dynamo's graph becomes
an op that starts from the function's inputs, and the compiler drops whatever nobody else reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from tma_transpose.cache_folder import fingerprint
from tma_transpose.pytorch.fusing.capture.following import CURRENT
from tma_transpose.pytorch.fusing.capture.graphs import noted
from tma_transpose.pytorch.fusing.capture.splitting import Run, Split
from tma_transpose.pytorch.fusing.planners import Planner
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.recording.interpreting import State
from tma_transpose.pytorch.fusing.segments import Segment
from tma_transpose.pytorch.portable import report
from tma_transpose.runtime.dynamo_private import comptime

__all__ = ["begin", "comptime", "end"]

CASTS = "tma_transpose.quantize", "tma_transpose.cast_transpose"
TENSORS, WRITTEN, NUMBERS = range(3)  # the op's lists
_STARTS: WeakKeyDictionary[fx.Graph, list[int]] = WeakKeyDictionary()
_JOINED: dict[str, "_Joined"] = {}  # Dynamo follows the function in every process, even where the compiler has a cache


def begin(context: Any) -> None:
    _STARTS.setdefault(context.graph(), []).append(len(_calls_in(context.graph())))


def end(context: Any) -> None:
    """A graph break in the function has started a new graph."""
    start = (_STARTS.get(context.graph()) or [0]).pop()
    nodes = [node for node in _calls_in(context.graph())[start:] if not (calls.is_answered(node) or _is_new_amax(node))]
    if CURRENT.get() or torch.compiler.is_exporting() or not any(map(_is_cast, nodes)):
        return
    for node in {one for call in nodes for one in (call, *call.all_input_nodes)}:
        node.meta.update(noted(node))
    for one in list(_joined_in(nodes, set(filter(_is_cast, nodes)))):
        one.take_the_casts_place()


def _joined_in(nodes: Sequence[fx.Node], casts: set[fx.Node]) -> Iterator["_Joined"]:
    """The compiler makes each write into an input, so a cast starts after the last."""
    split = Split(nodes, Planner(None, False, report))
    for step in takewhile(lambda step: isinstance(step, Run) or not calls.changes_state(step), split.steps):
        own = step.nodes if isinstance(step, Run) else []
        for prefix in (own[: place + 1] for place, node in enumerate(own) if node in casts):
            if not (writes := [place for place, node in enumerate(prefix[:-1]) if node in split.writing_inputs]):
                yield _Joined(prefix, split)
            elif not any(map(calls.changes_state, prefix)):
                yield from _joined_in(prefix[writes[-1] + 1 :], {prefix[-1]})


def _calls_in(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op != "placeholder"]


def _is_cast(node: fx.Node) -> bool:
    return str(node.target).startswith(CASTS)


def _is_new_amax(node: fx.Node) -> bool:
    """The compiler makes it, since a kernel takes its amax from memory."""
    return calls.name_of(node) == "zeros_like" and any(_is_cast(one) and one.args[3:4] == (node,) for one in node.users)


class _Joined:
    """A cast, which ends `prefix`, and what it needs of that, in a graph of their own."""

    def __init__(self, prefix: Sequence[fx.Node], split: Split) -> None:
        self._cast: fx.Node | None = prefix[-1]
        self._writes = calls.name_of(prefix[-1]).endswith("_out")
        written = [one for one in prefix[-1].args[3:] if isinstance(one, fx.Node)] if self._writes else []
        needed = {prefix[-1], *(node for node in prefix if node in split.writing or calls.changes_state(node))}
        for node in reversed(prefix):
            needed.update(node.all_input_nodes if node in needed and node not in written else ())
        members = [node for node in prefix if node in needed and node not in written]
        outside = {one: None for node in members for one in node.all_input_nodes if one not in members}
        self._lists: tuple[list[fx.Node], ...] = [], [], []
        graph, places = fx.Graph(), {}
        copies = {node: graph.placeholder(node.name) for node in outside}
        copies |= ((node, graph.node_copy(node, copies.__getitem__)) for node in members)
        graph.output(copies[prefix[-1]])
        for node, copy in copies.items():
            copy.meta = noted(node)
        for node in outside:
            kind = WRITTEN if node in written else TENSORS if type(calls.example_of(node)) is calls.Example else NUMBERS
            places[copies[node]] = kind, len(self._lists[kind])
            self._lists[kind].append(node)
        self._state = replace(State.present(), is_grad_enabled=False)
        run = Run([copies[node] for node in members], True, copies[prefix[-1]])
        self._segment = Segment(run, torch.nn.Module(), Planner(None, False, report), state=self._state)
        self._places = [places[node] for node in self._segment.inputs]
        self._key = fingerprint(str(graph), self._places, self._state, [*map(calls.changing_number, run.nodes)])

    def take_the_casts_place(self) -> None:
        cast, lists, self._cast, self._lists = self._cast, self._lists, None, ([], [], [])
        if cast is not None and all(isinstance(calls.example_of(node), int | float) for node in lists[NUMBERS]):
            _JOINED.setdefault(self._key, self)
            ops = torch.ops.tma_transpose
            cast.target, cast.args = (ops.fused_out if self._writes else ops.fused).default, (*lists, self._key)

    def __call__(self, *lists: Sequence[Any]) -> Any:
        with self._state.entered() if self._state.autocasts else torch.no_grad():
            (results,) = self._segment.run(*(lists[kind][place] for kind, place in self._places))
        return None if self._writes else list(results)


def _run(tensors: Sequence[Tensor], written: Sequence[Tensor], numbers: Sequence[Any], key: str) -> Any:
    return _JOINED[key](tensors, written, numbers)


_LIBRARY = torch.library.Library("tma_transpose", "FRAGMENT")
for _name, _written, _result in (("fused", "Tensor[]", "Tensor[]"), ("fused_out", "Tensor(a!)[]", "()")):
    _LIBRARY.define(f"{_name}(Tensor[] tensors, {_written} written, Scalar[] numbers, str key) -> {_result}")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")  # a cast has no gradient
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tma_transpose::{_name}", _run, lib=_LIBRARY)
