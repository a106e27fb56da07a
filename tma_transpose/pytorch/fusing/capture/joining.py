"""Under Inductor, lets each `quantize` take in the pointwise work and the rearrangements that lead to it.

Inductor cannot fuse into an op of ours, and would store its operand. A step joins where that moves no more bytes.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from tma_transpose.pytorch.fusing.capture.graphs import noted
from tma_transpose.pytorch.fusing.capture.splitting import Run
from tma_transpose.pytorch.fusing.planners import Planner
from tma_transpose.pytorch.fusing.recording.indexing import index_of_rows
from tma_transpose.pytorch.fusing.recording.interpreting import State
from tma_transpose.pytorch.fusing.recording.moves import MOVES
from tma_transpose.pytorch.fusing.recording.recorder import name_of
from tma_transpose.pytorch.fusing.recording.symbolic import hint
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.pytorch.fusing.segments import Segment
from tma_transpose.pytorch.joined_casts import graph_of, text_of
from tma_transpose.pytorch.portable import has_kernels, report
from tma_transpose.runtime.dispatcher_private import is_mutating

aten = torch.ops.aten
VIEWS = "view", "_unsafe_view", "permute", "expand", "slice", "select", "squeeze", "unsqueeze", "alias"
OTHERS = "full", "scalar_tensor", "prims::convert_element_type"
# Inductor calls a library for these, so their results are in memory. It would fuse most others into what follows.
STORED = "mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm"
SMALL_SHARE = 1 / 8  # of a step's elements. Less is broadcast, and is computed once.
MOST_STEPS = 200
# In reads. A tensor that is stored only for a cast is written once, and most recipes read it twice.
STORING = 3


class Intake(NamedTuple):
    """What a cast would take in, to compute a node."""

    steps: frozenset[fx.Node]
    reads: dict[fx.Node, int]  # bytes, times STORING for a tensor that would not be in memory otherwise


def join_casts(graph: fx.Graph) -> int:
    casts = [node for node in graph.nodes if node.target is torch.ops.tma_transpose.quantize.default]
    if not (casts := [cast for cast in casts if not cast.args[3] and has_kernels(cast.meta["val"][0].device)]):
        return 0
    reaches, places = _reaches(graph, set(casts)), {node: place for place, node in enumerate(graph.nodes)}
    for cast in casts:
        steps = [*sorted(reaches[cast.args[0]].steps, key=places.__getitem__), cast]
        if all(_name(step) in VIEWS for step in steps[:-1]):
            continue
        inputs = dict.fromkeys(one for step in steps for one in step.all_input_nodes if one not in steps)
        tensors, sizes = (
            [one for one in inputs if isinstance(one.meta["val"], kind)] for kind in (Tensor, torch.SymInt)
        )
        if len(tensors) + len(sizes) == len(inputs):
            cast.args = tensors, sizes, text_of([*tensors, *sizes], list(map(_call_of, steps)))
            cast.target = torch.ops.tma_transpose.quantize_after.default
            cast.meta.pop("eager_input_vals", None)
    for node in sorted({step for reach in reaches.values() for step in reach.steps}, key=lambda node: -places[node]):
        if not node.users:
            graph.erase_node(node)
    return len(casts)


def _reaches(graph: fx.Graph, casts: set[fx.Node]) -> dict[fx.Node, Intake]:
    written = {node.args[0] for node in graph.nodes if _name(node) and is_mutating(node.target)}
    joinable, only_cast = set[fx.Node](), set(casts)
    for node in graph.nodes:
        if written.isdisjoint(node.all_input_nodes) and _can_join(node):
            joinable.add(node)
        elif _name(node) in VIEWS and node.args[0] in written:  # the backward pass would read its new values
            written.add(node)
    for node in reversed(graph.nodes):
        # Inductor computes the operand of a sum, such as a bias's gradient, on the way.
        if node in joinable and all(user in only_cast or _name(user) == "sum" for user in node.users):
            only_cast.add(node)
    reaches: dict[fx.Node, Intake] = {}
    for node in graph.nodes:
        size, name = _bytes_of(node), _name(node)
        is_stored = (
            name in STORED or name in ("", "view") or not only_cast.issuperset(node.users) or name.startswith("tma_")
        )
        reaches[node] = Intake(frozenset(), {node: size * (1 if is_stored else STORING)})
        if node not in joinable:
            continue
        sources = [reaches[one] for one in node.all_input_nodes if _goes_on(node, one, reaches[one])]
        reads = {
            one: min(cost, STORING * size) if name in VIEWS else cost for s in sources for one, cost in s.reads.items()
        }
        steps = frozenset([node]).union(*(source.steps for source in sources))
        is_cheaper = name in VIEWS or sum(reads.values()) <= size * (STORING if node in only_cast else 1)
        if is_cheaper and len(steps) <= MOST_STEPS:
            reaches[node] = Intake(steps, reads)
    return reaches


def _goes_on(node: fx.Node, source: fx.Node, reach: Intake) -> bool:
    """Whether the source counts. A gather takes its tensors from memory."""
    if not isinstance(value := source.meta.get("val"), Tensor) or _name(node) == "index":
        return False
    is_constant = not any(one not in reach.steps for step in reach.steps or [node] for one in step.all_input_nodes)
    return is_constant or _name(node) == "cat" or hint(value.numel()) > SMALL_SHARE * hint(node.meta["val"].numel())


def _name(node: fx.Node) -> str:
    return name_of(node.target) if hasattr(node.target, "overloadpacket") else ""


def _can_join(node: fx.Node) -> bool:
    name, values = _name(node), [one.meta.get("val") for one in (node, *node.all_input_nodes)]
    if not (name in POINTWISE or name in MOVES or name in (*VIEWS, *OTHERS, "index")) or is_mutating(node.target):
        return False
    if not all(isinstance(value, Tensor | torch.SymInt) for value in values) or any(leaves(complex, node.args)):
        return False
    if node.target is aten.view.dtype:  # which needs its tensor in memory, and laid out as it is here
        return False
    if None in hint(tuple(value.numel() if isinstance(value, Tensor) else value for value in values)):
        return False  # a size that depends on a tensor's values
    return name != "index" or index_of_rows(name, *mapped(fx.Node, lambda one: one.meta["val"], node.args)) is not None


def _bytes_of(node: fx.Node) -> int:
    if not isinstance(x := node.meta.get("val"), Tensor):
        return 0
    return prod(size or 0 for size in hint(tuple(x.shape))) * x.itemsize


def _call_of(node: fx.Node) -> tuple[fx.Node, Any, Any, Any]:
    """Inductor may lay an input out in any way, which no view would survive."""
    if _name(node) == "prims::convert_element_type":
        return node, aten.to.dtype, (node.args[0], node.meta["val"].dtype), {}
    return node, aten.reshape.default if _name(node).endswith("view") else node.target, node.args, node.kwargs


def fused_steps(steps: str, arguments: Sequence[Any]) -> Callable[..., list[Tensor]]:
    """For arguments of these kinds, at any sizes."""
    module = fx.GraphModule(torch.nn.Module(), graph := graph_of(steps))
    FakeTensorProp(module).propagate(*arguments)
    for node in graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
        node.meta = noted(node)
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    planner, state = Planner(None, False, report, is_rough=True), State(False, (), torch.get_default_dtype())
    segment = Segment(Run(nodes, True, nodes[-1]), module, planner, state=state)
    places = [list(graph.nodes).index(node) for node in segment.inputs]
    return lambda *given: list(segment.run(*(given[place] for place in places))[0])
