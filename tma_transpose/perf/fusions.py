"""The workloads as nvFuser's users write them. Each body takes its `ops`, then P, which permutes, then the inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.perf.jobs import TOKEN_UNIT
from tma_transpose.runtime.signature import dtype_name

Body = Callable[..., list[Any]]


def define(
    body: Body, dims: Sequence[int], inputs: Sequence[Tensor], dtype: torch.dtype, is_segmented: bool = False
) -> Any:
    """Symbolic sizes, contiguous inputs and contiguous outputs."""
    from tma_transpose.nvfuser.native import NVFUSER_DTYPES, nv

    def declared(element: torch.dtype) -> Any:
        if dtype_name(element) not in NVFUSER_DTYPES:
            raise Unsupported(f"nvFuser has no {dtype_name(element)}")
        return NVFUSER_DTYPES[dtype_name(element)]

    def finished(result: Any) -> Any:
        if not result.ndim:  # an amax
            return result
        result = fd.ops.cast(result, result_type)
        if is_segmented:
            return fd.ops.segment_set(result)
        return fd.ops.stride_order(result, list(range(len(dims)))[::-1])

    types, result_type = [declared(x.dtype) for x in inputs], declared(dtype)
    with nv.FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1] * x.dim(), True, kind) for x, kind in zip(inputs, types, strict=True)]
        for result in body(fd.ops, lambda x: fd.ops.permute(x, list(dims)), *tensors):
            fd.add_output(finished(result))
    return fd


def _stretched(ops: Any, small: Any, like: Any) -> Any:
    return ops.broadcast(small, [axis < like.ndim - small.ndim for axis in range(like.ndim)])


def _gelu(ops: Any, x: Any) -> Any:
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, math.sqrt(0.5))), 1.0))


def _silu(ops: Any, x: Any) -> Any:
    return ops.mul(x, ops.sigmoid(x))


def _relu(ops: Any, x: Any) -> Any:
    return ops.where(ops.gt(x, 0.0), x, 0.0)


def _halves(ops: Any, x: Any) -> tuple[Any, Any]:
    *outer, width = ops.shape(x)
    zeros, middle = [0] * len(outer), ops.div(width, 2)
    return ops.slice(x, [*zeros, 0], [*outer, middle]), ops.slice(x, [*zeros, middle], [*outer, width])


def _swiglu(ops: Any, permuted: Any, x: Any) -> list[Any]:
    gate, up = _halves(ops, x)
    return [permuted(ops.mul(_silu(ops, gate), up))]


def _pad_tokens(ops: Any, permuted: Any, x: Any) -> list[Any]:
    missing = ops.mod(ops.sub(TOKEN_UNIT, ops.mod(ops.size(x, x.ndim - 2), TOKEN_UNIT)), TOKEN_UNIT)
    return [permuted(ops.pad(x, [0, 0, 0, missing]))]


def _cast_both(ops: Any, permuted: Any, x: Any, scale: Any) -> list[Any]:
    return [q := ops.clamp(ops.mul(x, scale), -448.0, 448.0), permuted(q)]


def _delayed(ops: Any, permuted: Any, x: Any, scale: Any, cell: Any) -> list[Any]:
    amax = ops.max(ops.abs(ops.cast(x, cell.dtype())), list(range(x.ndim)))
    return [*_cast_both(ops, permuted, x, scale), amax]


FUSIONS: dict[str, Body] = {
    "copy": lambda ops, P, x: [P(x)],
    "add_relu": lambda ops, P, x, y: [P(ops.relu(ops.add(x, y)))],
    "silu_gate": lambda ops, P, x, z: [P(ops.mul(x, _silu(ops, z)))],
    "add_other_layout": lambda ops, P, x, y: [ops.add(P(x), y)],
    "bias": lambda ops, P, x, b: [ops.add(P(x), _stretched(ops, b, x))],
    "gelu_position": lambda ops, P, x, p: [ops.add(P(_gelu(ops, x)), _stretched(ops, p, x))],
    "two_outputs": lambda ops, P, x: [P(ops.abs(x)), P(ops.neg(x))],
    "cast_both": _cast_both,
    "delayed": _delayed,
    "swiglu": _swiglu,
    "pad_tokens": _pad_tokens,
    "segmented_relu": lambda ops, P, x: [_relu(ops, P(x))],
    "segmented_add_relu": lambda ops, P, x, y: [_relu(ops, P(ops.add(x, y)))],
    "segment_between": lambda ops, P, x: [P(ops.segment_set(ops.cast(ops.neg(x), x.dtype())))],
    "second_half": lambda ops, P, x: [P(_halves(ops, x)[1])],
    "join": lambda ops, P, x, y: [P(ops.cat([x, y], 0))],
    "uneven_join": lambda ops, P, x, y: [P(ops.cat([x, y], 0))],
    "pad_by_one": lambda ops, P, x: [P(ops.pad(x, [1, 1, 1, 1]))],
    "reshape": lambda ops, P, x: [P(ops.reshape(x, ops.shape(x)[::-1]))],
}
