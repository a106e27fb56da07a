"""Chooses the tensors that a part keeps for its backward pass.

It keeps the inputs and results that eager saves, and computes eager's other saved tensors again from those. One that
needs anything more is stored, or else what it needs is copied, whichever is smaller. So it never holds more than eager,
and nothing that eager has let go of can change a gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph, Subgraph
from tma_transpose.pytorch.fusing.recording.miniatures import layout_of
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Origin, TorchCall, beneath
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage
from tma_transpose.pytorch.fusing.recording.symbolic import hint, meta
from tma_transpose.pytorch.fusing.recording.trees import mapped


class Saving:
    """`kept` has each real tensor, with the value that it holds. `places` says which are eager's saved tensors.

    A second derivative flows into a saved tensor. `handles` lists those that are no input or result, and so need an
    output of the real node to stand for them.
    """

    def __init__(self, graph: AutogradGraph, part: Subgraph, keeps_all: bool) -> None:
        self._saved = {place: graph.saved[place] for place in part.saved}
        self.kept: list[tuple[Origin, Node]] = []
        self.places: dict[int, int] = {}
        tensors = {place: x for place, x in self._saved.items() if not is_number(x)}
        self.handles = [n for n in tensors if graph.edges[n] is not None and graph.edges[n] not in graph.tensors]
        stored, copied = (list(tensors), []) if keeps_all else _choose(tensors, graph, part)
        firsts: dict[int, int] = {}
        for place in stored:
            self.places[place] = firsts.setdefault(place if keeps_all else id(tensors[place]), len(self.kept))
            if self.places[place] == len(self.kept):
                self.kept.append((tensors[place].source(), tensors[place].read()))
        self.computed = [place for place in tensors if place not in self.places]
        self.kept += ((_private(node, graph), node) for node in copied)

    def restored(self, kept: Sequence[StandIn], numbers: dict[int | None, StandIn]) -> dict[int, StandIn]:
        """Eager's saved tensors, from those that came back. `numbers` is by place among the forward pass's inputs."""
        known: dict[Node, Node] = {}
        for (_, value), x in zip(self.kept, kept, strict=True):
            if (x.shape, x.dtype, x.device) != (value.shape, value.dtype, value.device):
                raise Unsupported(
                    f"a tensor that was saved as {value.dtype} of shape {value.shape} on {value.device} "
                    f"has come back as {x.dtype} of shape {tuple(x.shape)} on {x.device}"
                )
            known[value] = x.read()
        found = {place: kept[at] for place, at in self.places.items()}
        for place, x in self._saved.items():
            if is_number(x):
                found[place] = numbers[x.source().memory.position]
            elif place not in found:
                for node in beneath([x.read()], known):
                    args, kwargs = mapped(Node, known.__getitem__, (node.args, node.kwargs))
                    is_loaded = node.name == "load"
                    known[node] = (
                        numbers[args[0].position].read() if is_loaded else replace(node, args=args, kwargs=kwargs)
                    )
                found[place] = StandIn.of(Storage(layout_of(torch.empty_like, x.shape, x), x.device, known[x.read()]))
        return found


def is_number(x: StandIn) -> bool:
    return x.home.memory is not None and x.home.memory.is_number


def _choose(tensors: dict[int, StandIn], graph: AutogradGraph, part: Subgraph) -> tuple[list[int], list[Node]]:
    """The saved tensors to keep, and the reads of others to copy."""
    values = {place: x.read() for place, x in tensors.items()}
    free = [place for place, x in tensors.items() if x.home.memory is not None]
    known, lacking, reads = {values[place] for place in free}, list[int](), dict[Node, None]()
    has_tables = False
    for place in (place for place in tensors if place not in free):
        nodes = beneath([values[place]], known)
        own = [node for node in nodes if node.origin and not node.origin.memory.is_number]
        has_tables |= any(node.name == "table" for node in nodes)  # whose tensors might come back laid out unlike
        lacking += [place] * bool(own or has_tables)
        reads |= dict.fromkeys(own)
        known.add(values[place])
    homes = {tensors[place].home.layout for place in lacking}
    stored = sum(_bytes(layout.shape, layout.dtype) for layout in homes)
    copied = sum(_bytes(node.shape, node.dtype) for node in reads if _is_shared(node, graph))
    # Of equals, the kernel stores a tensor as large as its result more cheaply than PyTorch copies one.
    rides_along = any(hint(x.numel()) == hint(graph.likes[part.outputs[0]].numel()) for x in homes)
    if has_tables or stored < copied or (stored == copied and rides_along):
        return sorted(free + lacking), []
    return free, list(reads)


def _bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return prod(hint(tuple(shape)), start=dtype.itemsize)


def _is_shared(read: Node, graph: AutogradGraph) -> bool:
    """With the caller, who may write it."""
    return read.origin is not None and (read.origin.memory.position is not None or read.origin.memory in graph.results)


def _private(read: Node, graph: AutogradGraph) -> Origin:
    if read.origin is not None and not _is_shared(read, graph):
        return read.origin
    return Origin(Memory(meta((), (), read.dtype), read.device, made_by=TorchCall(Tensor.clone, (read.origin,))))
