"""`cast_transpose`: a scaled, saturating cast, written in both layouts from one read."""

from functools import lru_cache

import torch
from torch import Tensor

from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Scalar, dense_strides
from tma_transpose.pytorch.permute import REMEMBERED_SHAPES, transpose
from tma_transpose.pytorch.portable import call_or_none, is_dtensor
from tma_transpose.pytorch.tracing import is_being_fused
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import PLAIN_TYPES, Signature, dtype_name, info_of, is_lazy, signature
from tma_transpose.runtime.torch_private import is_observed

FLOATS = {getattr(torch, name) for name, dtype in DTYPES.items() if dtype.kind == "float"}


def cast_transpose(x: Tensor, dtype: torch.dtype, scale: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
    """Returns `q = (x * scale).to(dtype)` and `q.mT`, both contiguous.

    The product is taken in float32, or in float64 for such an `x`, and saturates on its way to fp8.
    `scale` is a number, or a tensor that broadcasts to `x`. There is no gradient, and no amax.
    """
    if x.dim() < 2 or x.dtype not in FLOATS or dtype not in FLOATS:
        raise ValueError(
            "cast_transpose casts a floating-point tensor of 2 or more dimensions to a floating-point dtype, "
            f"each with one number in an element, and got {x.dtype} of shape {tuple(x.shape)} to {dtype}"
        )
    tensor, number = (scale, 1.0) if isinstance(scale, Tensor) else (None, 1.0 if scale is None else float(scale))
    if tensor is not None:
        _check_scale(x, tensor)
    if x.requires_grad or (tensor is not None and tensor.requires_grad):
        x, tensor = x.detach(), None if tensor is None else tensor.detach()
    is_compiling = torch.compiler.is_compiling()
    is_watched = is_compiling or is_observed()
    if is_dtensor(x) or (is_watched and not is_compiling and is_being_fused()):
        return (cast := _cast(x, dtype, tensor, number).contiguous()), transpose(cast)
    is_direct = not is_watched and all(map(_is_bare, (x, tensor)))
    results: tuple[Tensor, Tensor] = (_run if is_direct else _cast_transpose_op)(x, dtype, tensor, number)
    return results


def _is_bare(x: Tensor | None) -> bool:
    return x is None or (type(x) in PLAIN_TYPES and not is_lazy(x))


def _check_scale(x: Tensor, scale: Tensor) -> None:
    if scale.device != x.device and (scale.dim() or scale.device.type != "cpu"):
        raise ValueError(f"scale is on {scale.device}, and x is on {x.device}")
    if scale.dtype not in FLOATS:
        raise ValueError(f"scale must be a floating-point tensor, not {scale.dtype}")
    pairs = zip(reversed(scale.shape), reversed(x.shape), strict=False)
    if scale.dim() > x.dim() or not all(size == 1 or size == wanted for size, wanted in pairs):
        raise ValueError(f"scale has shape {tuple(scale.shape)}, which does not broadcast to {tuple(x.shape)}")


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _cast(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> Tensor:
    working = _working_dtype(x.dtype)
    product = x.to(working) * (number if scale is None else scale.to(working))
    if dtype.itemsize == 1:
        product = product.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return product.to(dtype)


def _run(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    if scale is not None and scale.device != x.device:
        number, scale = scale.item(), None
    if (call := _planned(signature(x), dtype, None if scale is None else signature(scale))) is None:
        cast = x.new_empty(x.shape, dtype=dtype).copy_(_cast(x, dtype, scale, number))
        return cast, transpose(cast)
    cast, transposed = call([x, number if scale is None else scale])
    return cast, transposed


@lru_cache(REMEMBERED_SHAPES)
def _planned(source: Signature, dtype: torch.dtype, scale: Signature | None) -> Call | None:
    if 0 in source[0]:
        return None
    return call_or_none(source[3], lambda: Call(_analyze(source, dtype, scale), source[3]))


def _analyze(source: Signature, dtype: torch.dtype, scale: Signature | None) -> Analysis:
    shape, working, expressions = tuple(source[0]), dtype_name(_working_dtype(source[2])), Expressions()

    def load(position: int, key: Signature) -> Value:
        return expressions.cast(expressions.load(position, info_of(key)), working)

    factor = expressions.scalar(Scalar(working, 1)) if scale is None else load(1, scale)
    product = expressions.apply("mul", [load(0, source), factor], working, shape)
    if dtype == torch.float8_e8m0fnu:  # the one fp8 type whose cast does not saturate
        limits = (expressions.constant(limit, working) for limit in (torch.finfo(dtype).min, torch.finfo(dtype).max))
        product = expressions.apply("clamp", [product, *limits], working, shape)
    cast = expressions.cast(product, dtype_name(dtype))
    crossed = expressions.permute(cast, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))
    stores = [
        (value, TensorInfo(value.shape, dense_strides(value.shape), dtype_name(dtype))) for value in (cast, crossed)
    ]
    return Analysis(expressions.problem(stores), tuple(Result(tensor) for _, tensor in stores))


@torch.library.custom_op("tma_transpose::cast_transpose", mutates_args=())
def _cast_transpose_op(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    return _run(x, dtype, scale, number)


@_cast_transpose_op.register_fake
def _new_outputs(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.mT.shape, dtype=dtype)
