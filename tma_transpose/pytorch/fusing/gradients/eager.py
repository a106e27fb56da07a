"""Has PyTorch take the steps of a recorded backward pass, on real tensors.

That serves a second derivative, a gradient that is sparse or batched, and whatever else no kernel takes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph, Edge, Subgraph
from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.fusing.recording.trees import mapped
from tma_transpose.runtime.dispatcher_private import Hollow, dispatching_to, present_dispatcher, set_signs


class Carrier(Hollow):
    """Autograd ties it to the recorded graph, while the tensor that it carries stays in the real one."""

    carried: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Carrier":
        is_strided = x.layout is torch.strided
        layout = (
            meta(x.shape, x.stride(), x.dtype) if is_strided else torch.empty(x.shape, dtype=x.dtype, device="meta")
        )
        new = cls.like(set_signs(layout, x.is_conj(), x.is_neg()), x.device)
        new.carried = x
        return new


class _Carrying:
    def __init__(self) -> None:
        self._dispatcher, self._creates_graph = present_dispatcher(), torch.is_grad_enabled()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default:  # autograd's own, as it saves or unpacks a tensor
            return Carrier.of(args[0].carried) if type(args[0]) is Carrier else Hollow.like(args[0], args[0].device)
        given, keywords = mapped(Carrier, lambda x: x.carried, (args, kwargs or {}))
        with self._dispatcher(), torch.set_grad_enabled(self._creates_graph):
            result = op(*given, **keywords)
        return args[0] if args and result is given[0] and not op.is_view else mapped(Tensor, Carrier.of, result)


def eager_gradients(
    graph: AutogradGraph, part: Subgraph, given: Mapping[Edge, Tensor], saved: Mapping[int, Tensor]
) -> Sequence[Tensor | None]:
    incoming, carriers = mapped(Tensor, Carrier.of, (dict(given), dict(saved)))
    with dispatching_to(_Carrying()):
        found: Any = graph.gradients(part, incoming, carriers.__getitem__, create_graph=torch.is_grad_enabled())
    return [None if x is None else x.carried for x in found]


class Revealed(torch.autograd.Function):
    """The values of a saved tensor, in the place that its handle has in the graph."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
