"""A graph of Dynamo's, with only what splitting needs of its notes."""

import re
from typing import Any

import torch
from torch import Tensor, fx

from tma_transpose.pytorch.fusing.recording.calls import Example, is_answered
from tma_transpose.pytorch.fusing.recording.symbolic import hint
from tma_transpose.pytorch.fusing.recording.trees import leaves

# As their code names them. A Path would drop the "." that sys.path may have put there.
TORCH, PACKAGE = LIBRARIES = torch.__file__.removesuffix("__init__.py"), __file__.rpartition("pytorch/fusing")[0]
STREAMS = (torch.Stream, torch.Event)


class TracedGraph:
    def __init__(self, module: Any) -> None:
        """It takes a copy, which holds none of Dynamo's fake tensors."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self.results = graph.graph_copy(module.graph, copies)
        for node, copy in copies.items():
            copy.meta = noted(node)
            if node.target == "item" and type(copy.meta["example"]) is float:  # one that changes, and comes as it is
                copy.op, copy.target = "call_function", float
            if is_answered(node):
                graph.erase_node(copy)
        ending = module.compile_subgraph_reason
        self.module, self.ending, self.changes_objects = module, _described(ending), bool(ending.written)
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.nodes = [node for node in graph.nodes if node.op != "placeholder"]
        graph.output(self.results)  # which makes it a user of each


def _described(ending: Any) -> str | None:
    """Why Dynamo could go no further, unless the function has returned."""
    if not ending.graph_break:
        return None
    lines = (
        f" at {at.filename}:{at.lineno}" for at in ending.user_stack[::-1] if not at.filename.startswith(LIBRARIES)
    )
    return f"Python runs a step{next(lines, '')}: {first_lines(ending.reason)}"


def first_lines(message: object) -> str:
    """Dynamo's messages go on with advice for users of `torch.compile`."""
    return " ".join(". ".join(filter(None, str(message).splitlines()[:2])).replace("Explanation:", "").split())


def uses_streams(module: fx.GraphModule) -> bool:
    return any(
        "stream" in node.meta.get("custom", ()) or isinstance(node.meta.get("example_value"), STREAMS)
        for node in module.graph.nodes
    )


def noted(node: fx.Node) -> dict[str, Any]:
    value = node.meta.get("example_value")
    lines = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return {
        "example": _example(value),
        "has_tensors": any(True for _ in leaves(Tensor, value)),
        "line": next((":".join(line) for line in reversed(lines) if not line[0].startswith(LIBRARIES)), None),
    }


def _example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_example, value))
    if not isinstance(value, Tensor):
        return number if isinstance(number := hint(value), int | float) else None
    if value.layout is not torch.strided or value.is_nested:
        return None
    sizes, strides = hint((tuple(value.shape), value.stride()))
    if None in (*sizes, *strides):
        return None
    signature = sizes, strides, value.dtype, value.device, 0
    return Example((signature, value.requires_grad, value.is_conj(), value.is_neg()))
