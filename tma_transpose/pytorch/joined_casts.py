"""The op that stands in Inductor's graph for a `quantize` and the steps that lead to it.

Its steps are text, so that a graph from Inductor's cache runs in a process that never saw them.
"""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

CONSTANTS = torch.dtype, torch.layout, torch.memory_format


def text_of(inputs: Sequence[fx.Node], steps: Sequence[tuple[fx.Node, Any, Any, Any]]) -> str:
    """Each step is its node, its op, and that op's arguments and keywords."""
    places = {node: place for place, node in enumerate([*inputs, *(step[0] for step in steps)])}

    def encoded(item: Any) -> dict[str, Any]:
        if isinstance(item, fx.Node):
            return {"$value": places[item]}
        return {"$torch": str(item).removeprefix("torch.")} if isinstance(item, CONSTANTS) else {"$device": str(item)}

    return json.dumps([len(inputs), *((str(op), args, kwargs) for _, op, args, kwargs in steps)], default=encoded)


def graph_of(text: str) -> fx.Graph:
    def decoded(item: Any) -> Any:
        match item:
            case {"$value": place}:
                return values[place]
            case {"$torch": name}:
                return getattr(torch, name)
            case {"$device": name}:
                return torch.device(name)
            case dict():
                return {key: decoded(one) for key, one in item.items()}
        return list(map(decoded, item)) if type(item) is list else item

    (count, *steps), graph = json.loads(text), fx.Graph()
    values = [graph.placeholder(f"input_{place}") for place in range(count)]
    for op, args, kwargs in steps:
        values.append(graph.call_function(operator.attrgetter(op)(torch.ops), tuple(decoded(args)), decoded(kwargs)))
    graph.output(values[-1])
    return graph


_kernels: dict[str, Callable[..., list[Tensor]]] = {}


@torch.library.custom_op("tma_transpose::quantize_after", mutates_args=(), tags=[torch.Tag.flexible_layout])
def quantize_after(tensors: Sequence[Tensor], sizes: Sequence[int], steps: str) -> list[Tensor]:
    if steps not in _kernels:
        from tma_transpose.pytorch.fusing.capture.joining import fused_steps  # loads Dynamo

        _kernels[steps] = fused_steps(steps, [*tensors, *sizes])
    return _kernels[steps](*tensors, *sizes)


@quantize_after.register_fake
def _interpreted(tensors: Sequence[Tensor], sizes: Sequence[int], steps: str) -> Any:
    return fx.Interpreter(torch.nn.Module(), graph=graph_of(steps)).run(*tensors, *sizes)
