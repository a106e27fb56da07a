"""What the layers require of their arguments, and of their backward passes."""

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from tma_transpose.fp8.casts import check_recipe
from tma_transpose.pytorch.portable import is_dense, require_tensor
from tma_transpose.pytorch.quantize_checks import SOURCES


def output_dtype(x: Tensor, weight: Tensor, recipe: str, rank: int) -> torch.dtype:
    """As `F.linear` would have it. `rank` is the weight's."""
    check_recipe(recipe)
    if is_tracing():
        raise RuntimeError("torch.jit.trace cannot follow an fp8 layer. Use torch.export or torch.compile")
    for name, one in (("x", x), ("weight", weight)):
        require_tensor(one, name)
        if not is_dense(one):
            raise ValueError(f"{name} is sparse or nested. Pass a dense tensor, such as a jagged one's `values()`")
        if one.dtype not in SOURCES:
            raise ValueError(f"{name} is {one.dtype}, and must be bfloat16, float16 or float32")
    if weight.dim() != rank or not x.dim() or x.shape[-1] != weight.shape[-1] or x.device != weight.device:
        raise ValueError(
            f"x is {tuple(x.shape)} on {x.device}, and weight {tuple(weight.shape)} on {weight.device}. "
            f"They must be (..., K) and {'(N, K)' if rank == 2 else '(G, N, K)'}, on one device"
        )
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise ValueError(f"x is {x.dtype} and weight is {weight.dtype}. Outside autocast they must be the same")
    return x.dtype


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("an fp8 layer has no second derivative, and its backward pass has create_graph=True")
