"""`convert`."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from tma_transpose.fp8.casts import RECIPES, check_recipe
from tma_transpose.fp8.gemms import require_gemm
from tma_transpose.fp8.layer import Linear
from tma_transpose.pytorch.portable import is_dtensor
from tma_transpose.pytorch.quantize_checks import SOURCES
from tma_transpose.runtime.signature import PLAIN_TYPES

logger = logging.getLogger("tma_transpose")
Model = TypeVar("Model", bound=nn.Module)
# A narrower layer, such as a router or an adapter, loses more to its casts than its GEMMs gain. The second limit is a
# share of the model's width, so that a model which is scaled down for a test is converted as the real one is.
LEAST_WIDTH, LEAST_SHARE = 512, 1 / 8


def convert(model: Model, recipe: str = "row", *, filter: Callable[[nn.Module, str], bool] | None = None) -> Model:
    """Turns each `nn.Linear` that can gain into a `tt.fp8.Linear`, in place. Its parameters and hooks stay.

    It takes only layers for which `filter(module, name)` holds. The logger "tma_transpose" says why it leaves any.

    >>> model = tt.fp8.convert(torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.Linear(4096, 10)))
    >>> [isinstance(layer, tt.fp8.Linear) for layer in model]
    [True, False]
    """
    check_recipe(recipe)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if not (filter is None or callable(filter)):
        raise TypeError(f"filter must be a function of a layer and its name, not a {type(filter).__name__}")
    layers = {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear)}
    least = min(LEAST_SHARE * max(map(_width_of, layers.values()), default=0), LEAST_WIDTH)
    chosen = []
    for name, layer in layers.items():
        if (
            cause := "the filter leaves it out"
            if filter and not filter(layer, name)
            else _why_not(layer, recipe, least)
        ):
            logger.info("fp8.convert leaves %s as it is: %s", name or "the model", cause)
        else:
            chosen.append(layer)
    for device in {layer.weight.device for layer in chosen}:
        require_gemm(recipe, torch.device("cuda") if device.type == "meta" and torch.cuda.is_available() else device)
    for layer in chosen:
        layer.__class__, layer.recipe = Linear, recipe  # type: ignore[assignment]
    if stacked := [name for name, one in model.named_parameters() if "expert" in name and one.data.dim() == 3]:
        logger.warning("fp8.convert leaves stacked experts such as %s as they are. Use grouped_linear", stacked[0])
    logger.log(
        logging.INFO if chosen else logging.WARNING,
        "fp8.convert turned %d of %d nn.Linear layers to %r",
        *(len(chosen), len(layers), recipe),
    )
    return model


def _width_of(layer: nn.Linear) -> int:
    return min(layer.in_features, layer.out_features)


def _why_not(layer: nn.Linear, recipe: str, least_width: float) -> str | None:
    shape, unit = f"{layer.in_features} x {layer.out_features}", RECIPES[recipe].unit
    if type(layer) not in (nn.Linear, Linear) or "forward" in vars(layer):
        return f"it is a {type(layer).__name__} with its own forward or parametrization"
    if layer.weight.dtype not in SOURCES or not (type(layer.weight) in PLAIN_TYPES or is_dtensor(layer.weight)):
        return f"its weight is a {type(layer.weight).__name__} of {layer.weight.dtype}"
    if layer.in_features % unit or layer.out_features % unit:
        return f"it is {shape}, and the GEMMs of {recipe!r} take multiples of {unit}"
    return f"at {shape} it is too narrow to gain" if _width_of(layer) < least_width else None
