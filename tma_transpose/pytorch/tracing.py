"""Runs a function without computing anything, and notes the ATen operations behind each result.

The function's Python runs on every call, so nothing that it reads can go stale. Each torch call in it is
looked up in a memo, and only a new one is worked out, on fake tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.nodes import Node, require_fusable
from tma_transpose.runtime.signature import is_lazy, require_plain, signature
from tma_transpose.runtime.torch_private import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    function_modes,
    set_grad_enabled,
    tree_map_only,
)

PROPERTIES = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "is_cuda",
    "is_cpu",
    "layout",
    "requires_grad",
    "itemsize",
    "is_nested",
    "is_quantized",
)
METHODS = ("size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "element_size", "__len__")
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in PROPERTIES),
    *(getattr(Tensor, name) for name in METHODS),
    torch.numel,
    set_grad_enabled,
    torch.is_floating_point,
}
# A fake tensor refuses `mask << 3`, which eager takes.
SAME_RESULT = {
    torch.ops.aten.__lshift__.Scalar: torch.ops.aten.bitwise_left_shift.Tensor_Scalar,
    torch.ops.aten.__rshift__.Scalar: torch.ops.aten.bitwise_right_shift.Tensor_Scalar,
    torch.ops.aten.__lshift__.Tensor: torch.ops.aten.bitwise_left_shift.Tensor,
    torch.ops.aten.__rshift__.Tensor: torch.ops.aten.bitwise_right_shift.Tensor,
}


def current_trace() -> "Trace | None":
    if torch.compiler.is_compiling():
        return None
    return next((mode for mode in function_modes() if isinstance(mode, Trace)), None)


def _listed(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, list | tuple) else (result,)


class NoKernels(Unsupported):
    """PyTorch is the expected way to run these tensors, so it needs no warning."""


class Memo(TorchDispatchMode):
    """Holds every fake tensor that it has seen, so their ids stay theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode()
        self.nodes: dict[int, Node] = {}
        self.results: dict[Any, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        require_fusable(op)
        result = SAME_RESULT.get(op, op)(*args, **(kwargs or {}))
        for tensor in (results := _listed(result)):
            self.nodes.setdefault(id(tensor), Node(tensor, op, args, kwargs or {}, results=results))
        return result


class Trace(TorchFunctionMode):
    """One call. `inputs` are the real tensors that it used, wherever it found them."""

    def __init__(self, memo: Memo, takes_device: Callable[[torch.device], bool]) -> None:
        super().__init__()
        self.memo, self.inputs, self._takes_device = memo, list[Tensor](), takes_device
        self.amaxes: list[tuple[Tensor, Tensor]] = []  # each cell, and what it is raised to the largest of
        self.has_gradients = False
        self._fakes: dict[int, Tensor] = {}

    def raise_amax(self, cell: Tensor, x: Tensor) -> None:
        self.amaxes.append((cell.detach(), x.detach()))  # a traced call turns each into its stand-in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            return function(*args, **(kwargs or {}))
        state = torch.get_default_dtype(), torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
        key = function, state, self._key(args), self._key(tuple(kwargs.items())) if kwargs else None
        if key not in self.memo.results:
            args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs or {}))
            with torch.inference_mode(False), self.memo.fake_mode, self.memo:
                if function in (Tensor.data_ptr, Tensor.numpy, Tensor.__repr__, Tensor.__format__):
                    result = None  # on a fake tensor these warn, or answer wrongly
                else:
                    result = function(*args, **kwargs)
            if not _listed(result) or any(id(one) not in self.memo.nodes for one in _listed(result)):
                raise Unsupported(f"it calls `{getattr(function, '__name__', function)}`, which cannot be fused")
            self.memo.results[key] = result
        return self.memo.results[key]

    def _key(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(self._fake(value))
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        return type(value), repr(value)  # tells 1 from 1.0 and 0.0 from -0.0

    def _fake(self, tensor: Tensor) -> Tensor:
        if type(tensor) is FakeTensor and id(tensor) in self.memo.nodes:
            return tensor
        if id(tensor) not in self._fakes:
            self._check_input(tensor)
            key = len(self.inputs), signature(tensor)
            if key not in self.memo.results:
                with torch.inference_mode(False), self.memo.fake_mode:
                    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
                self.memo.nodes[id(fake)] = Node(fake, position=key[0], signature=key[1])
                self.memo.results[key] = fake
            self._fakes[id(tensor)] = self.memo.results[key]
            self.inputs.append(tensor)
        return self._fakes[id(tensor)]

    def _check_input(self, tensor: Tensor) -> None:
        require_plain(tensor)
        is_cpu_scalar = tensor.is_cpu and not tensor.dim()
        if not tensor.numel() or not (is_cpu_scalar or self._takes_device(tensor.device)):
            raise NoKernels(f"a tensor is empty, or on {tensor.device}, which has no TMA kernels")
        self.has_gradients |= tensor.requires_grad and torch.is_grad_enabled()
        if is_lazy(tensor):
            raise Unsupported("an input is a lazily negated or conjugated view")
