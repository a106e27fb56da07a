"""Names the arguments of a function's torch calls, and its results, by keys that later calls find again."""

from collections.abc import Callable
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording import describe
from tma_transpose.pytorch.fusing.steps import Handle, Reference
from tma_transpose.runtime.signature import require_plain
from tma_transpose.runtime.torch_private import is_zero, tree_flatten

EXACT = {int, bool, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format}
PLAIN = (float, Number, str, range, type)


class NoKernels(Unsupported):
    """PyTorch is the expected way to run these tensors, so it needs no warning."""


# The leaves, with a Reference for each handle; their structure, or None for one result; and the handles' keys.
# One handle alone has only its key.
Returned = tuple[list[Any], Any, tuple[int, ...]]


def any_device(device: torch.device) -> bool:
    return True


class Keys:
    """The part of a trace that knows its tensors. `inputs` are the real tensors that it used, wherever it found them.

    With `gives_verdict` it takes tensors that have no kernels as if they had.
    """

    def __init__(self, takes_device: Callable[[torch.device], bool], gives_verdict: bool) -> None:
        self.inputs: list[Tensor] = []
        self.takes_device, self._gives_verdict, self._has_gradients = takes_device, gives_verdict, False
        self._input_keys: dict[int, Any] = {}
        self._renamed: dict[int, Handle] = {}

    def _by_its_last_name(self, handle: Handle) -> Handle:
        return self._renamed.get(handle.key, handle)

    def _with_references(self, result: Any) -> Returned:
        if type(result) is Handle:
            return [], None, (self._key(result),)
        leaves, structure = ([result], None) if isinstance(result, Tensor) else tree_flatten(result, _is_size)
        for leaf in leaves:
            if not isinstance(leaf, Tensor | torch.Size | int | float | str | None):
                raise Unsupported(
                    f"it returns a {type(leaf).__name__}; return tensors, or tuples, lists or dicts of them"
                )
        leaves = [Reference(self._key(leaf)) if type(leaf) is Handle else leaf for leaf in leaves]
        return leaves, structure, tuple({leaf.key: None for leaf in leaves if type(leaf) is Reference})

    def _key(self, value: Any) -> Any:
        if (kind := type(value)) is Handle:
            if value.grad_fn is not None and (self._has_gradients or _leads_to_a_real_tensor(value.grad_fn)):
                raise Unsupported(
                    "a custom autograd.Function has made this tensor, and its backward pass would be lost"
                )
            return (self._by_its_last_name(value) if self._renamed else value).key
        if kind in EXACT:
            return kind, value
        if isinstance(value, Tensor):
            return self._input_keys.get(id(value)) or self._new_input(value)
        if isinstance(value, (list, tuple)):
            return kind, *map(self._key, value)
        if kind is slice and not any(isinstance(end, Tensor) for end in (value.start, value.stop, value.step)):
            return slice, repr(value)
        if not isinstance(value, PLAIN):
            raise Unsupported(f"it is given a {type(value).__name__}, whose contents a kernel cannot follow")
        return kind, repr(value)  # tells 0.0 from -0.0, and equals itself for NaN

    def _new_input(self, tensor: Tensor) -> Any:
        require_plain(tensor)
        (shape, _, _, device, _), requires_grad, _, _ = description = describe(tensor)
        is_taken = self.takes_device(device) if shape or not tensor.is_cpu else True
        if not is_taken and self._gives_verdict:  # this input is in the key of the next step, so no kernel follows it
            is_taken, self.takes_device = True, any_device
        if 0 in shape or is_zero(tensor) or not is_taken:
            raise NoKernels(f"a tensor has no memory, or is on {device}, which has no TMA kernels")
        self._has_gradients |= requires_grad
        key = self._input_keys[id(tensor)] = len(self.inputs), description
        self.inputs.append(tensor)
        return key


def _is_size(item: Any) -> bool:
    return type(item) is torch.Size


def _leads_to_a_real_tensor(node: Any) -> bool:
    """A custom function may give a gradient to an argument that its forward pass never reads."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return type(getattr(node, "variable", None)) is not Handle
    return any(_leads_to_a_real_tensor(earlier) for earlier, _ in node.next_functions if earlier is not None)
