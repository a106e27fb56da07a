"""PyTorch's fp8 GEMMs, as `a @ b.mT` of what `quantize` gives. A CPU multiplies the same values in float32."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tma_transpose.errors import SetupError
from tma_transpose.fp8.casts import GEMM_UNIT, RECIPES, cast, cast_weight
from tma_transpose.ir.recipes import SCALE_PITCH, spelling_of
from tma_transpose.pytorch.dequantize import dequantize
from tma_transpose.runtime.dispatcher_private import without_autocast

Scaled = tuple[Tensor, Tensor]  # data, and its scales
SCALINGS = {"tensor": "TensorWise", "row": "RowWise", "1x128": "BlockWise1x128", "128x128": "BlockWise128x128"}


def gemm(
    a: Scaled, b: Scaled, blocks: tuple[str, str], dtype: torch.dtype, bias: Tensor | None, is_fast: bool
) -> Tensor:
    """`is_fast` lets the tensor cores add with fewer bits."""
    if not a[0].is_cuda:
        with without_autocast():
            left, right = (
                dequantize(*one, spelling_of(block), torch.float32) for one, block in zip((a, b), blocks, strict=True)
            )
            return functional.linear(left, right, None if bias is None else bias.float()).to(dtype)
    data, scale = b
    if blocks[1] == "128x128" and scale.shape[1] % SCALE_PITCH:
        scale = functional.pad(scale, (0, -scale.shape[1] % SCALE_PITCH), value=1)
    scale = scale.T if blocks[1] in ("row", "128x128") else scale
    kinds = [getattr(functional.ScalingType, SCALINGS[block]) for block in blocks]
    options = {"bias": bias, "output_dtype": dtype, "use_fast_accum": is_fast and blocks[0] != "1x128"}
    return functional.scaled_mm(a[0], data.T, a[1], kinds[0], scale, kinds[1], **options)  # type: ignore[arg-type]


def grouped_gemm(a: Scaled, b: Scaled, ends: Tensor, is_fast: bool) -> Tensor:
    """With a scale for each row. `ends` divide a's rows where b has a matrix for each group, and else the sum."""
    if a[0].is_cuda:
        by_row = functional.ScalingType.RowWise
        scales = a[1].flatten(), by_row, b[1].flatten(b[0].dim() - 2), by_row
        product: Callable[..., Tensor] = functional.scaled_grouped_mm  # type: ignore[attr-defined]
        return product(a[0], b[0].mT, *scales, offs=ends, use_fast_accum=is_fast)
    groups, left, right = [slice(*pair) for pair in pairwise([0, *ends.tolist()])], a[0].float(), b[0].float()
    with without_autocast():
        if right.dim() == 3:
            return torch.cat([left[at] * a[1][at] @ (right[n] * b[1][n]).T for n, at in enumerate(groups)]).bfloat16()
        return (torch.stack([left[:, at] @ right[:, at].T for at in groups]) * a[1] * b[1].mT).bfloat16()


def require_gemm(recipe: str, device: torch.device, is_grouped: bool = False) -> None:
    if device.type == "cuda" and (cause := _why_not(recipe, device, is_grouped)):
        others = [repr(other) for other in RECIPES if not is_grouped and not _why_not(other, device, False)]
        raise SetupError(
            f"torch {torch.__version__} has no {'grouped ' * is_grouped}fp8 GEMM for recipe={recipe!r} on the "
            f"{torch.cuda.get_device_name(device)}. "
            + (f"Use {' or '.join(others)}" if others else "Stay in bfloat16")
            + f". PyTorch says: {cause}"
        )


@cache
def _why_not(recipe: str, device: torch.device, is_grouped: bool) -> str | None:
    """It asks PyTorch, since the answer changes with the card, the version and the build."""
    x = torch.ones(512, 512, dtype=torch.bfloat16, device=device)
    a, b = cast(x, recipe, "plain")[:2], cast_weight(x, recipe, "plain")[:2]
    try:
        if is_grouped:
            rows, ends = x.new_ones(1, len(x), 1, dtype=torch.float32), x.new_full((1,), GEMM_UNIT, dtype=torch.int32)
            grouped_gemm((a[0], rows), (b[0][None], rows), ends, False)
        else:
            gemm(a, b, RECIPES[recipe][:2], torch.bfloat16, None, False)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as refusal:
        return str(refusal).partition("\n")[0]
    return None
