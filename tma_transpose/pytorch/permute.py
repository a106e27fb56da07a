"""`permute`, `transpose` and `contiguous`: bit-exact copies of any dtype."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, strided
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis, Result, analyze_permute
from tma_transpose.ir.expressions import TensorInfo
from tma_transpose.ir.problem import overlaps_itself
from tma_transpose.planning.gpu import VECTOR_BYTES
from tma_transpose.pytorch.out_checks import check_out, check_targets, refuse_overlap
from tma_transpose.pytorch.portable import (
    REMEMBERED_SHAPES,
    call_or_none,
    is_dense,
    is_dtensor,
    must_write_by_copy,
    require_tensor,
)
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import PLAIN_TYPES, Signature, dtype_name, has_memory, info_of, is_lazy, signature
from tma_transpose.runtime.torch_private import is_below_autograd, is_observed, is_transformed

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CHANNELS_LAST = {(torch.channels_last, 4): (0, 2, 3, 1), (torch.channels_last_3d, 5): (0, 2, 3, 4, 1)}


def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None, pad: bool = False) -> Tensor:
    """`x.permute(dims).contiguous()`, and never a view.

    `out` receives the result; it may have any strides, and may overlap `x`. `pad` starts each row of a new
    output on a multiple of 16 bytes, and leaves the padding unwritten.

    >>> y = tt.permute(torch.randn(8, 64, 32, device="cuda"), (2, 0, 1))
    >>> y.shape, y.is_contiguous()
    (torch.Size([32, 8, 64]), True)
    """
    dims = tuple(dims)
    if not is_compiling() and not is_observed() and _is_bare(x):  # the dispatcher alone costs more than an eager call
        has_gradient = x.requires_grad and torch.is_grad_enabled() and not is_below_autograd()
        if out is None:
            copied: Tensor = (_copy_with_gradient if has_gradient else _copy)(x, dims, pad)
            return copied
        if not (pad or has_gradient) and _is_bare(out) and not out.requires_grad and _has_copied(x, dims, out):
            increment_version(out)
            return out
    require_tensor(x)
    if not is_dense(x) or x.is_quantized:
        raise ValueError("x is sparse, nested or quantized, and only a dense tensor has strides to permute")
    order = _checked_dims(dims, x.dim())
    if out is not None:
        check_out(x, order, out, pad, x.dtype)
        if must_write_by_copy() or (not is_compiling() and is_lazy(out)):
            if is_compiling():
                check_targets("out", [out])
            return out.copy_(permute(x, order))
        torch.ops.tma_transpose.permute_out(x, order, out)
        return out
    if is_dtensor(x):
        return _permute_shards(x, order, pad)
    if not is_compiling() and is_transformed():
        return new_output(x, order, pad).copy_(x.permute(order))
    result: Tensor = torch.ops.tma_transpose.permute(x, order, pad)
    return result


def transpose(x: Tensor, dim0: int = -2, dim1: int = -1, *, out: Tensor | None = None, pad: bool = False) -> Tensor:
    """`x.transpose(dim0, dim1).contiguous()`, and never a view. `out` and `pad` are as in `permute`.

    >>> x = torch.randn(101, 64, device="cuda")
    >>> tt.transpose(x).stride(), tt.transpose(x, pad=True).stride()
    ((101, 1), (104, 1))
    """
    require_tensor(x)
    dims = list(range(x.dim()))
    first, second = _checked_dim(dim0, len(dims)), _checked_dim(dim1, len(dims))
    if dims:
        dims[first], dims[second] = second, first
    return permute(x, dims, out=out, pad=pad)


def contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """`x.contiguous(memory_format=...)`. Like it, it returns `x` itself when that has the layout already.

    >>> images = torch.randn(2, 16, 8, 8, device="cuda")
    >>> tt.contiguous(images, torch.channels_last).stride()
    (1024, 1, 128, 16)
    """
    require_tensor(x)
    if memory_format == torch.contiguous_format:
        return x if x.is_contiguous() else permute(x, range(x.dim()))
    dims = CHANNELS_LAST.get((memory_format, x.dim()))
    if dims is None or x.is_contiguous(memory_format=memory_format):
        return x.contiguous(memory_format=memory_format)  # x, or torch's own error
    result = permute(x, dims).permute(_inverse(dims))
    # Autograd restricts a view that was made with no gradient, and eager's result is no view.
    return result if is_compiling() or is_observed() or result.requires_grad else result.detach()


def _is_bare(x: Tensor) -> bool:
    """Whether its memory is all there is to it."""
    return type(x) in PLAIN_TYPES and x.layout is strided and not (x.is_nested or x.is_quantized or is_lazy(x))


def _copy(x: Tensor, dims: tuple[int, ...], pad: bool) -> Tensor:
    if (call := _planned(signature(x), dims, pad, None)) is None:
        return _copy_in_torch(new_output(x, _checked_dims(dims, x.dim()), pad), x.permute(dims))
    out = call.new_result(0)
    call.launch((x.data_ptr(), out.data_ptr()))
    return out


def _has_copied(x: Tensor, dims: tuple[int, ...], out: Tensor) -> bool:
    """Whether a kernel of ours has taken it. None takes an `out` that does not fit."""
    if (call := _planned(signature(x), dims, False, signature(out))) is None:
        return False
    source, target = x.data_ptr(), out.data_ptr()
    if call.races(0, target, (source,)):
        call([x, out])
    else:
        call.launch((source, target))
    return True


def _copy_in_torch(out: Tensor, x: Tensor) -> Tensor:
    """As integers, since PyTorch has no copy for packed dtypes such as float4_e2m1fn_x2."""
    bits = INTEGERS.get(x.itemsize, x.dtype)
    out.view(bits).copy_(x.view(bits))
    return out


@lru_cache(REMEMBERED_SHAPES)
def _planned(source: Signature, dims: tuple[int, ...], pad: bool, target: Signature | None) -> Call | None:
    return call_or_none(_analyze, (source, target), dims, pad)


def _analyze(source: Signature, target: Signature | None, dims: tuple[int, ...], pad: bool) -> Analysis:
    shape, _, dtype, device, _ = source
    order = _checked_dims(dims, len(shape))
    sizes = tuple(shape[dim] for dim in order)
    if target and ((target[0], *target[2:4]) != (sizes, dtype, device) or overlaps_itself(*target[:2])):
        raise Unsupported("out does not fit")
    new = TensorInfo(sizes, _output_strides(sizes, dtype.itemsize, pad), dtype_name(dtype))
    result = Result(new) if target is None else Result(info_of(target), overwrites=1)
    return analyze_permute(info_of(source), order, dtype.itemsize, result)


def _output_strides(sizes: Sequence[int], itemsize: int, pad: bool) -> tuple[int, ...]:
    """Sizes may be symbolic."""
    unit = max(VECTOR_BYTES // itemsize, 1) if pad else 1
    strides, stride = [], 1
    for size in reversed(sizes):
        strides.append(stride)
        # Dynamo refuses sym_max on ints.
        least = torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1)
        stride *= (least + unit - 1) // unit * unit
        unit = 1
    return tuple(reversed(strides))


def new_output(x: Tensor, dims: Sequence[int], pad: bool, dtype: torch.dtype | None = None) -> Tensor:
    sizes = [x.shape[dim] for dim in dims]
    return x.new_empty_strided(sizes, _output_strides(sizes, (dtype or x.dtype).itemsize, pad), dtype=dtype)


def _checked_dim(dim: int, rank: int) -> int:
    limit = max(rank, 1)
    if not -limit <= operator.index(dim) < limit:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {rank} dimensions")
    return dim % limit


def _checked_dims(dims: Sequence[int], rank: int) -> list[int]:
    order = [_checked_dim(dim, rank) for dim in dims]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"dims {tuple(dims)} must name each of the tensor's {rank} dimensions once")
    return order


def _inverse(dims: Sequence[int]) -> list[int]:
    return [dims.index(dim) for dim in range(len(dims))]


def _permute_shards(x: Any, dims: list[int], pad: bool) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    if pad:
        raise ValueError("pad=True does not apply to a DTensor, whose shards each have their own strides")
    view = x.permute(dims)  # torch's sharding rule gives the placements, and moves nothing
    local = x.to_local(grad_placements=[Replicate() if place.is_partial() else place for place in x.placements])
    strides = _output_strides(view.shape, x.element_size(), False)
    return DTensor.from_local(permute(local, dims), x.device_mesh, view.placements, shape=view.shape, stride=strides)


@torch.library.custom_op("tma_transpose::permute", mutates_args=())
def _permute_op(x: Tensor, dims: Sequence[int], pad: bool) -> Tensor:
    return _copy(x, tuple(dims), pad)


@torch.library.custom_op("tma_transpose::permute_out", mutates_args=("out",))
def _permute_out_op(x: Tensor, dims: Sequence[int], out: Tensor) -> None:
    refuse_overlap(out)
    if not _has_copied(x, tuple(dims), out):
        _copy_in_torch(out, _copy(x, tuple(dims), False))  # they may overlap


def _remember_dims(ctx: Any, inputs: tuple[Tensor, Sequence[int], bool], output: Tensor) -> None:
    ctx.dims, ctx.strides = inputs[1], inputs[0].stride()


def _permute_back(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    """It gets x's order of axes, or autograd would transpose it once more, on its way into `.grad`."""
    view = gradient.permute(_inverse([dim % len(ctx.dims) for dim in ctx.dims]))
    order = sorted(range(len(ctx.dims)), key=lambda dim: -ctx.strides[dim])
    if gradient.layout is not strided or (inside_out := view.permute(order)).is_contiguous():
        return view, None, None
    if not is_compiling() and _is_bare(gradient) and has_memory(gradient):
        return permute(view, order).permute(_inverse(order)), None, None
    return torch.ops.tma_transpose.permute(inside_out, sorted(order), False).permute(_inverse(order)), None, None


class _Permute(torch.autograd.Function):
    """The op's gradient, without the op."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: tuple[int, ...], pad: bool) -> Tensor:
        ctx.dims, ctx.strides = dims, x.stride()
        return _copy(x, dims, pad)

    backward = staticmethod(_permute_back)


# Function.apply adds what torch.func needs, which does not come this way, at half of an eager call's time.
_copy_with_gradient = super(torch.autograd.Function, _Permute).apply
_permute_op.register_fake(new_output)
_permute_op.register_autograd(_permute_back, setup_context=_remember_dims)
