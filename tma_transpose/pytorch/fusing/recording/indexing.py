"""`x[index]` and `index_select` along the first axis. A kernel finds both tensors in memory."""

from typing import Any

import torch
from torch import Tensor

from tma_transpose.ir.problem import dense_strides
from tma_transpose.pytorch.fusing.recording.miniatures import layout_of
from tma_transpose.pytorch.fusing.recording.nodes import Node, Place
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage, moved
from tma_transpose.pytorch.fusing.recording.symbolic import meta

INDEXING = "index", "index_select"


def index_of_rows(name: str, x: Tensor, *rest: Any) -> Tensor | None:
    """Of an operation with these arguments, if it takes whole rows and no more."""
    if name == "index_select":
        index = rest[1] if rest[0] in (0, -x.dim()) and rest[1].dim() == 1 else None
    else:
        index = rest[0][0] if rest[0] and all(other is None for other in rest[0][1:]) else None
    if index is None or index.dtype not in (torch.int32, torch.int64) or index.device != x.device:
        return None
    return index if x.dim() and x.numel() and index.dim() and index.numel() else None


def gathered(name: str, x: Any, index: Any) -> StandIn:
    shape = *index.shape, *x.shape[1:]
    strides = dense_strides(shape)
    if name == "index":
        strides = layout_of(_first_rows, shape, meta(x.shape, x.stride(), torch.uint8), index).stride()
    if index.dim() > 1:
        index = (index if index.is_contiguous() else index.clone(memory_format=torch.contiguous_format)).view(-1)
    arguments = x.stored().read(), index.stored().read(), name == "index"
    rows = Node("gather", (index.numel(), *x.shape[1:]), x.dtype, x.device, arguments)
    new = StandIn.of(Storage(meta(shape, strides, x.dtype), x.device))
    new.write(moved(rows, Place(shape, dense_strides(shape))))
    return new


def _first_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[index * 0]
