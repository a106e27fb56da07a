"""`linear` and `Linear`."""

from math import prod
from typing import Any

from torch import Tensor, fx, nn

from tma_transpose.fp8.casts import check_recipe
from tma_transpose.fp8.checks import output_dtype
from tma_transpose.fp8.gemms import require_gemm
from tma_transpose.fp8.passes import applied
from tma_transpose.fp8.shards import on_shards
from tma_transpose.pytorch.portable import is_dtensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "row") -> Tensor:
    """`F.linear`, with its three products in fp8. `recipe` is "tensor", "row" or "block".

    >>> x, weight = torch.randn(2, 50, 256, device="cuda"), torch.randn(384, 256, device="cuda")
    >>> tt.fp8.linear(x, weight).shape
    torch.Size([2, 50, 384])
    """
    dtype = output_dtype(x, weight, recipe, 2)
    if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
        raise ValueError(f"bias is {tuple(bias.shape)} on {bias.device}, and must be ({len(weight)},) on {x.device}")
    bias = None if bias is None else bias.to(dtype)
    if is_dtensor(x) or is_dtensor(weight):
        y = on_shards(lambda x, weight: linear(x, weight, recipe=recipe), x, weight)
        return y if bias is None else y + bias
    y = applied(x.reshape(prod(x.shape[:-1]), x.shape[-1]), weight, bias, None, recipe, dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


fx.wrap("linear")  # a symbolic trace takes it whole


class Linear(nn.Linear):
    """An `nn.Linear` with the same parameters, whose products are in fp8.

    >>> layer = tt.fp8.Linear(256, 384, device="cuda", recipe="tensor")
    >>> layer(torch.randn(50, 256, device="cuda")).shape
    torch.Size([50, 384])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        recipe: str = "row",
    ) -> None:
        check_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        require_gemm(recipe, self.weight.device)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
