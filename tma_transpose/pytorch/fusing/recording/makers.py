"""Stand-ins that come from no other: the inputs, tensors of one number, and the function's own constants."""

from typing import Any

import torch
from torch import Tensor

from tma_transpose.ir.problem import alignment_of, dense_strides
from tma_transpose.pytorch.fusing.recording.miniatures import layout_of
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage
from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.runtime.dispatcher_private import set_signs
from tma_transpose.runtime.signature import PLAIN_TYPES, signature

CPU = torch.device("cpu")
MAKERS = ("empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor")  # also as new_* and *_like
# A tensor's signature, then whether it requires a gradient, and is lazily conjugated or negated.
Description = tuple[Any, ...]
NUMBER, NOT_PLAIN = "a number that changes", "no plain tensor"  # in place of a description
READ_BY_GRAPHS: dict[int, Tensor] = {}


def describe(x: Tensor) -> Description | str:
    try:
        return (signature(x), x.requires_grad, x.is_conj(), x.is_neg()) if type(x) in PLAIN_TYPES else NOT_PLAIN
    except RuntimeError:  # a sparse, nested or batched tensor has no address, or no strides
        return NOT_PLAIN


def input_at(position: int, description: Description | str) -> StandIn:
    is_number = description is NUMBER
    described: Any = (((), (), torch.float64, CPU, 0), False, False, False) if is_number else description
    (sizes, strides, dtype, device, address), requires_grad, is_conj, is_neg = described
    layout = meta(sizes, strides, dtype)
    memory = Memory(layout, device, position, alignment_of(address), is_number=is_number)
    new = StandIn.of(Storage(layout, device, memory=memory), set_signs(meta(sizes, strides, dtype), is_conj, is_neg))
    new.requires_grad = requires_grad
    return new


class Constant:
    """Gives a tensor that the function makes from its own numbers, and that is made only once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __call__(self) -> Tensor:
        tensor = self.tensor
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            READ_BY_GRAPHS[id(tensor)] = tensor  # nothing tells us when the graph is gone
        elif tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def __eq__(self, other: object) -> bool:
        """Two recordings of one call make the same one. Asking for its values would wait for the GPU."""
        return type(other) is Constant and other.tensor.shape == self.tensor.shape


def on_device(device: Any) -> torch.device:
    found = torch.device(device or "cpu")
    return torch.device("cuda", torch.cuda.current_device()) if found == torch.device("cuda") else found


def is_maker(name: str) -> bool:
    return name.removeprefix("new_").removesuffix("_like") in MAKERS


def made(name: str, args: list[Any], dtype: Any = None, device: Any = None, **options: Any) -> StandIn:
    kind, order = name.removeprefix("new_").removesuffix("_like"), options.get("memory_format")
    if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
        raise NotImplementedError("it makes a pinned or a sparse tensor")
    if kind != name:
        model = args.pop(0)
        dtype, device = dtype or model.dtype, device or model.device
    if kind == "scalar_tensor":
        args, number = [()], torch.scalar_tensor(args[0], dtype=dtype, device="cpu")
    elif kind == "full":
        number = torch.full((), args.pop(), dtype=dtype, device="cpu")
    else:
        number = getattr(torch, kind.removesuffix("_strided"))((), dtype=dtype, device="cpu")
    if name.endswith("_like"):
        layout = layout_of(
            torch.empty_like, model.shape, model, dtype=dtype, memory_format=order or torch.preserve_format
        )
    elif kind == "empty_strided" or order in (None, torch.contiguous_format):
        layout = meta(args[0], args[1] if kind == "empty_strided" else dense_strides(args[0]), number.dtype)
    else:
        layout = torch.empty(args[0], dtype=number.dtype, device="meta", memory_format=order)
    home = Storage(layout, on_device(device))
    if not kind.startswith("empty"):
        home.value = Node("fill", tuple(layout.shape), layout.dtype, home.device, (number.item(),))
    return StandIn.of(home)
