"""All that a plan assumes about a tensor, as a key that is cheap to build on every call."""

from typing import Any

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.ir.problem import alignment_of, span
from tma_transpose.runtime.torch_private import is_zero

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
# The last number of a signature is the address modulo 16, plus this where the storage is at address 0. That is so
# of a meta tensor, and of one whose memory was freed, as FSDP frees a parameter's.
NO_MEMORY = 16
LARGEST_STORAGE = 2**44  # bytes


def signature(x: torch.Tensor) -> Signature:
    address = x.data_ptr()
    is_freed = address < LARGEST_STORAGE and address == x.storage_offset() * x.itemsize  # the first spares two calls
    return x.shape, x.stride(), x.dtype, x.device, address & 15 | is_freed << 4


def require_memory(key: Signature) -> None:
    if key[4] >= NO_MEMORY and key[3].type != "meta" and 0 not in key[0]:
        raise RuntimeError(f"a tensor of shape {tuple(key[0])} has no memory: its storage has been freed")


def require_plain(tensor: Any) -> None:
    if type(tensor) not in PLAIN_TYPES:
        raise Unsupported(f"an input is a {type(tensor).__name__}, not a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("an input is sparse or nested")


def has_memory(x: torch.Tensor) -> bool:
    """A sparse tensor has none of its own, and nor have those of vmap, or autograd's zeros."""
    try:
        return x.data_ptr() != 0 or x.numel() == 0
    except RuntimeError:
        return False


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory holds something other than its values."""
    return tensor.is_neg() or tensor.is_conj() or is_zero(tensor)


def bytes_of(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last."""
    return range(start := tensor.data_ptr(), start + span(tensor.shape, tensor.stride()) * tensor.itemsize)


def laid_out_copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, and the same address modulo 16."""
    length, lead = span(x.shape, x.stride()) if x.numel() else 0, x.data_ptr() % 16
    source = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())[x.storage_offset() * x.itemsize :]
    memory = source.new_empty(lead + length * x.itemsize)
    memory[lead:] = source[: length * x.itemsize]
    return x.new_empty(0).set_(memory.untyped_storage(), lead // x.itemsize, x.shape, x.stride())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def info_of(key: Signature) -> TensorInfo:
    sizes, strides, dtype, _, offset = key
    return TensorInfo(tuple(sizes), strides, dtype_name(dtype), alignment_of(offset))
