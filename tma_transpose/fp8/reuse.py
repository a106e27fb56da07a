"""`reusing_weights`."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tma_transpose.fp8.casts import REUSED, cast_weight, key_of
from tma_transpose.fp8.layer import Linear
from tma_transpose.runtime.signature import PLAIN_TYPES, has_memory
from tma_transpose.runtime.torch_private import version_of


@contextlib.contextmanager
def reusing_weights(model: nn.Module, *experts: Tensor) -> Iterator[None]:
    """Casts each weight once, for all the microbatches inside. `experts` are weights for `grouped_linear`'s "row".

    The casts take two bytes for each parameter. They go at the end, or earlier at any optimizer's step.

    >>> model, microbatches = tt.fp8.Linear(256, 256, device="cuda"), torch.randn(4, 64, 256, device="cuda")
    >>> with tt.fp8.reusing_weights(model):
    ...     for x in microbatches:
    ...         model(x).sum().backward()
    """
    weights = [(layer.weight, layer.recipe) for layer in model.modules() if isinstance(layer, Linear)]
    keys: list[object] = []

    def forget(*_: object) -> None:
        while keys:
            REUSED.pop(keys.pop(), None)

    with register_optimizer_step_pre_hook(forget), contextlib.ExitStack() as stack:
        stack.callback(forget)
        for weight, recipe in (*weights, *((one, "row") for one in experts)):
            is_plain = type(weight) in PLAIN_TYPES and has_memory(weight) and not weight.is_inference()
            if is_plain and (key := key_of(weight, recipe)) not in REUSED:
                keys.append(key)
                REUSED[key] = weight, version_of(weight), cast_weight(weight, recipe, "both")
        yield
