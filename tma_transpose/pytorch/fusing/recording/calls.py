"""The kinds of call in a graph of Dynamo's, and what Dynamo knew of their results."""

import math
import operator
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, fx

from tma_transpose.pytorch.fusing.recording.makers import Description
from tma_transpose.pytorch.fusing.recording.numbers import ARITHMETIC
from tma_transpose.pytorch.fusing.recording.symbolic_ops import interpolate
from tma_transpose.pytorch.fusing.recording.trees import leaves

GRAD_MODE, ENTER_AUTOCAST, EXIT_AUTOCAST = STATE_CHANGES = "_set_grad_enabled", "_enter_autocast", "_exit_autocast"
WRITTEN_IN_PYTHON = "torch.nn.functional", "torch.functional", "torch._tensor", "einops.einops"
VIEWS_BY_ATTRIBUTE = ("T", "mT", "H", "mH", "real", "imag")
# These act on autograd's graph, or hand a tensor's memory out.
NEVER_RECORDED = ("requires_grad_", "detach_", "retain_grad", "backward", "share_memory_", "data_ptr", "numpy")
# PyTorch's calls that write nothing, so that our operations may wait until after them. A schema cannot tell:
# `batch_norm` writes its statistics, and does not say so.
ONLY_READING = """
linear bilinear matmul mm bmm addmm baddbmm einsum outer conv1d conv2d conv3d conv_transpose1d conv_transpose2d
scaled_dot_product_attention softmax log_softmax layer_norm rms_norm group_norm normalize norm vector_norm
sum mean var std var_mean amax amin max min argmax argmin any all cumsum logsumexp sort topk
getitem index_select gather max_pool2d avg_pool2d adaptive_avg_pool2d interpolate rand randn rand_like randn_like
""".split()  # noqa: SIM905
TAKING_A_NUMBER = {*ARITHMETIC, "truediv", "true_divide"}


@dataclass(frozen=True)
class Example:
    """A tensor as Dynamo saw it, with each size at its first value. PyTorch's kernels may give other strides."""

    description: Description


def name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def described(node: fx.Node) -> str:
    """The call as its author wrote it."""
    return f"`{name_of(node)}`" + (f" at {line}" if (line := node.meta["line"]) else "")


def example_of(item: Any) -> Any:
    """An Example, a number, or a tuple of those. None for anything else."""
    return item.meta.get("example") if isinstance(item, fx.Node) else item


def has_tensors(node: fx.Node) -> bool:
    return any(one.meta.get("has_tensors") for one in (node, *node.all_input_nodes))


def changes_state(node: fx.Node) -> bool:
    return node.op == "call_function" and name_of(node) in STATE_CHANGES


def gives_numbers(node: fx.Node) -> bool:
    """From other numbers, or a tensor's sizes."""
    example = example_of(node)
    is_known = example is not None and not any(True for _ in leaves((Example, type(None)), example))
    return is_known and is_recordable(node)


def is_answered(node: fx.Node) -> bool:
    """Dynamo has used the answer, as to `x.is_cpu`, and left the question in its graph."""
    return node.target is getattr and not node.users and name_of(node) not in VIEWS_BY_ATTRIBUTE


def takes_data(node: fx.Node) -> bool:
    """`x.data`, which is no work."""
    return name_of(node) == "_get_data_attr"


def takes_apart(node: fx.Node) -> bool:
    """A tuple of results."""
    return node.target is operator.getitem and type(example_of(node.args[0])) is tuple


def changes_strides(node: fx.Node) -> bool:
    """In place, as `x.t_()` does."""
    packet = getattr(torch.ops.aten, name, None) if (name := name_of(node)).endswith("_") else None
    overloads = (getattr(packet, one) for one in getattr(packet, "overloads", tuple)())
    return node.op.startswith("call") and any(torch.Tag.inplace_view in one.tags for one in overloads)


def only_reads(node: fx.Node) -> bool:
    return name_of(node) in ONLY_READING and is_recordable(node) and "out" not in node.kwargs


def is_recordable(node: fx.Node) -> bool:
    """Whether it touches nothing but its arguments, and so may be tried on stand-ins."""
    target, name = node.target, name_of(node)
    if node.op == "call_method":
        return type(example_of(node.args[0])) is Example and name not in NEVER_RECORDED
    if node.op != "call_function" or name in NEVER_RECORDED:
        return False
    if target is getattr:
        return name in VIEWS_BY_ATTRIBUTE
    if hasattr(target, "overloadpacket") or hasattr(target, "overloads"):
        return str(target).partition(".")[0] in ("aten", "tma_transpose")
    if any(target is getattr(module, name, None) for module in (operator, math)) or target in (abs, float):
        return True
    module = getattr(target, "__module__", None) or ""
    is_aten = isinstance(target, BuiltinFunctionType) and hasattr(torch.ops.aten, name)
    is_torchs = module.partition(".")[0] == "torch"
    return module in WRITTEN_IN_PYTHON or (is_torchs and (is_aten or name == "tensor" or name.startswith("sym_")))


def changing_number(node: fx.Node) -> fx.Node | None:
    """Its operand that is no constant of the graph, if a kernel can take that as an argument."""
    name = name_of(node).strip("_")
    if node.target is torch.scalar_tensor and node.kwargs == {"dtype": torch.float64, "device": "cpu"}:
        return node.args[0] if isinstance(node.args[0], fx.Node) else None
    if len(node.args) != 2 or node.kwargs or not {name, name.removeprefix("i")} & TAKING_A_NUMBER:
        return None
    is_operator = node.target is getattr(operator, name, None)
    for x, number in [node.args, node.args[::-1]][: 1 + is_operator]:
        if isinstance(number, fx.Node) and type(example_of(number)) in (int, float) and type(example_of(x)) is Example:
            (sizes, _, dtype, _, _), *_ = example_of(x).description
            return number if sizes and dtype.is_floating_point else None
    return None


def called(node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if target is torch.scalar_tensor and isinstance(args[0], Tensor):
        return args[0]
    if target is operator.truediv and changing_number(node) is node.args[0]:
        return Tensor.__rtruediv__(*args[::-1])  # a product with a reciprocal
    if target is torch.nn.functional.interpolate:
        return interpolate(*args, **kwargs)
    return (torch.tensor if name_of(node) == "tensor" else target)(*args, **kwargs)
