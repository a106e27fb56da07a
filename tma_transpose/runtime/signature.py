"""All that a plan assumes about a tensor, as a key that is cheap to build on every call."""

from typing import Any

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.ir.problem import alignment_of, span
from tma_transpose.runtime.torch_private import is_zero

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]


def signature(tensor: torch.Tensor) -> Signature:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def require_plain(tensor: Any) -> None:
    if type(tensor) not in PLAIN_TYPES:
        raise Unsupported(f"an input is a {type(tensor).__name__}, not a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("an input is sparse or nested")


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory holds something other than its values."""
    return tensor.is_neg() or tensor.is_conj() or is_zero(tensor)


def bytes_of(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last."""
    return range(start := tensor.data_ptr(), start + span(tensor.shape, tensor.stride()) * tensor.itemsize)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def info_of(key: Signature) -> TensorInfo:
    sizes, strides, dtype, _, offset = key
    return TensorInfo(tuple(sizes), strides, dtype_name(dtype), alignment_of(offset))
