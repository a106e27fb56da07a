"""`cast_transpose`: a scaled, saturating cast, written in both layouts from one read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from tma_transpose.ir.analysis import Analysis, Result, amax_result
from tma_transpose.ir.expressions import Expressions, TensorInfo
from tma_transpose.ir.problem import Scalar, dense_strides
from tma_transpose.pytorch import shards
from tma_transpose.pytorch.cast_checks import both_orders, check_amax, check_dtypes, check_pair, check_scale
from tma_transpose.pytorch.out_checks import check_targets, refuse_shared_memory
from tma_transpose.pytorch.permute import new_output, transpose
from tma_transpose.pytorch.portable import (
    REMEMBERED_SHAPES,
    call_or_none,
    is_being_fused,
    is_direct,
    is_dtensor,
    must_write_by_copy,
    refuse_array,
    require_tensor,
)
from tma_transpose.pytorch.terms import Term
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import Signature, dtype_name, info_of, signature

Factor = TypeVar("Factor", Tensor, Term)


def cast_transpose(
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | float | None = None,
    *,
    amax: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    pad: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `q = (x * scale).to(dtype)` and `q.mT`, both contiguous. There is no gradient.

    The product is taken in float32, or in float64 for such an `x`, and saturates on its way to fp8.
    `scale` is a number, or a tensor that broadcasts to `x`. `amax`, a float32 tensor of one element, becomes
    `max(amax, x.abs().max())`. `out` receives the pair of results, and `pad` starts their rows on 16-byte bounds.

    >>> x, amax = torch.full((64, 128), -3.0, device="cuda"), torch.zeros(1, device="cuda")
    >>> q, q_t = tt.cast_transpose(x, torch.float8_e4m3fn, scale=2.0, amax=amax)
    >>> q_t.shape, q_t[0, 0].item(), amax.item()
    (torch.Size([128, 64]), -6.0, 3.0)
    """
    require_tensor(x)
    check_dtypes(x, dtype)
    if isinstance(scale, float) and is_being_fused():  # Dynamo would follow the function anew for each float of an op's
        scale = torch.scalar_tensor(scale, dtype=torch.float64, device="cpu")
    refuse_array(scale, "scale")
    tensor, number = (scale, 1.0) if isinstance(scale, Tensor) else (None, 1.0 if scale is None else float(scale))
    if tensor is not None:
        check_scale(x, tensor)
    if x.requires_grad or (tensor is not None and tensor.requires_grad):
        x, tensor = x.detach(), None if tensor is None else tensor.detach()
    if amax is not None:
        check_amax(x, amax)
        amax = amax.detach() if amax.requires_grad else amax
    if out is not None:
        check_pair(x, dtype, out, pad)
        if must_write_by_copy():
            check_targets("out[0] out[1] amax", [*out] if amax is None else [*out, amax])
            cast, transposed = cast_transpose(x, dtype, number if tensor is None else tensor, amax=amax)
            return out[0].copy_(cast), out[1].copy_(transposed)
    elif is_dtensor(x):
        return _cast_shards(x, dtype, tensor, number, amax, pad)
    elif amax is not None or pad:
        out = [new_output(x, dims, pad, dtype) for dims in both_orders(x)]
    else:
        run = _run if is_direct(x, tensor) else _cast_transpose_op
        results: tuple[Tensor, Tensor] = run(x, dtype, tensor, number)
        return results
    if is_direct(x, tensor, amax, *out):
        _run_into(x, tensor, number, amax, out[0], out[1])
        torch.autograd.graph.increment_version(out if amax is None else [*out, amax])
    elif amax is not None and x.numel() and must_write_by_copy():
        largest = torch.zeros_like(amax)
        _cast_transpose_out_op(x, tensor, number, largest, out[0], out[1])
        amax.copy_(torch.maximum(amax, largest))
    else:
        _cast_transpose_out_op(x, tensor, number, amax, out[0], out[1])
    return out[0], out[1]


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def scaled_cast(x: Factor, dtype: torch.dtype, scale: Factor | None, number: float, saturates: bool = False) -> Factor:
    """`saturates` says that the cast itself does, as a kernel's does to every fp8 but e8m0."""
    working = _working_dtype(x.dtype)
    product = x.to(working) * (number if scale is None else scale.to(working))
    if dtype.itemsize == 1 and (dtype == torch.float8_e8m0fnu or not saturates):
        product = product.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return product.to(dtype)


def _cast_shards(
    x: Any, dtype: torch.dtype, scale: Tensor | None, number: float, amax: Tensor | None, pad: bool
) -> tuple[Tensor, Tensor]:
    if pad:
        raise ValueError("pad=True does not apply to a DTensor, whose shards each have their own strides")
    x = shards.without_partial_sums(x)
    own = number if scale is None else shards.local_part(scale, x)
    largest = None if amax is None else torch.zeros_like(amax)
    pieces = cast_transpose(x.to_local(), dtype, own, amax=largest)
    if amax is not None and largest is not None:
        cut = [dim for dim, place in enumerate(x.placements) if not place.is_replicate()]
        amax.clamp_(min=shards.largest_over(x, cut, largest.view(torch.int32)).view(torch.float32))
    cast, transposed = (
        shards.joined(x, piece, torch.empty(like.shape, device="meta"), like is not x, ())
        for piece, like in zip(pieces, (x, x.mT), strict=True)
    )
    return cast, transposed


def _on_one_device(x: Tensor, scale: Tensor | None, number: float) -> tuple[Tensor | None, float]:
    return (None, scale.item()) if scale is not None and scale.device != x.device else (scale, number)


def _signature_of(x: Tensor | None) -> Signature | None:
    return None if x is None else signature(x)


def _run(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    scale, number = _on_one_device(x, scale, number)
    if (call := _planned(signature(x), dtype, _signature_of(scale))) is None:
        cast = x.new_empty(x.shape, dtype=dtype).copy_(scaled_cast(x, dtype, scale, number))
        return cast, transpose(cast)
    cast, transposed = call([x, number if scale is None else scale])
    return cast, transposed


def _run_into(x: Tensor, scale: Tensor | None, number: float, amax: Tensor | None, out: Tensor, out_t: Tensor) -> None:
    written = {"out[0]": out, "out[1]": out_t} | ({} if amax is None else {"amax": amax})
    refuse_shared_memory(written)
    scale, number = _on_one_device(x, scale, number)
    targets = signature(out), signature(out_t)
    call = _planned(signature(x), out.dtype, _signature_of(scale), targets, _signature_of(amax))
    if call is not None:
        call([x, number if scale is None else scale, *written.values()])
        return
    cast = scaled_cast(x, out.dtype, scale, number)
    if amax is not None and x.numel():
        amax.clamp_(min=x.float().abs().amax())
    out.copy_(cast)
    out_t.copy_(cast.mT)


@lru_cache(REMEMBERED_SHAPES)
def _planned(
    source: Signature,
    dtype: torch.dtype,
    scale: Signature | None,
    targets: tuple[Signature | None, Signature | None] = (None, None),
    amax: Signature | None = None,
) -> Call | None:
    return call_or_none(_analyze, (source, scale, *targets, amax), dtype)


def _analyze(
    source: Signature,
    scale: Signature | None,
    out: Signature | None,
    out_t: Signature | None,
    amax: Signature | None,
    dtype: torch.dtype,
) -> Analysis:
    """The call's inputs are x, the scale, the two targets and the amax."""
    shape, expressions, has_amax = tuple(source[0]), Expressions(), amax is not None
    number = Scalar(dtype_name(_working_dtype(source[2])), 1)
    factor = Term(expressions, expressions.scalar(number) if scale is None else expressions.load(1, info_of(scale)))
    x = Term(expressions, expressions.load(0, info_of(source))).to(_working_dtype(source[2]))
    cast = scaled_cast(x, dtype, factor, 1.0, saturates=True).value
    values = cast, expressions.permute(cast, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))
    results = [Result(info_of(target), overwrites=place) for place, target in enumerate((out, out_t), 2) if target] or [
        Result(TensorInfo(value.shape, dense_strides(value.shape), dtype_name(dtype))) for value in values
    ]
    stores = [(value, result.tensor) for value, result in zip(values, results, strict=True)]
    return Analysis(expressions.problem(stores, [x.value] * has_amax), (*results, *[amax_result(4)] * has_amax))


@torch.library.custom_op("tma_transpose::cast_transpose", mutates_args=())
def _cast_transpose_op(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    if scale is not None:
        check_scale(x, scale)
    return _run(x, dtype, scale, number)


@_cast_transpose_op.register_fake
def _new_outputs(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.mT.shape, dtype=dtype)


@torch.library.custom_op("tma_transpose::cast_transpose_out", mutates_args=("amax", "out", "out_t"))
def _cast_transpose_out_op(
    x: Tensor, scale: Tensor | None, number: float, amax: Tensor | None, out: Tensor, out_t: Tensor
) -> None:
    """A stored graph may bring tensors that `cast_transpose` has not seen."""
    if scale is not None:
        check_scale(x, scale)
    if amax is not None:
        check_amax(x, amax)
    check_pair(x, out.dtype, (out, out_t), False)
    _run_into(x, scale, number, amax, out, out_t)
