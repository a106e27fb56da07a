"""Makes a trace's calls again, on real tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tma_transpose.pytorch.fusing.steps import RENAMING, Reference, Step, default_dtype_as, in_state
from tma_transpose.pytorch.fusing.trees import mapped

Numbers = Mapping[Step, tuple[Any, float]]  # the function and the number of each call whose number became an input


def replay(last: Step, inputs: Sequence[Tensor], numbers: Numbers) -> dict[int, Tensor]:
    """Gives what each handle up to this step stands for."""

    def real(reference: Reference) -> Tensor:
        return values[reference.key] if isinstance(reference.key, int) else inputs[reference.key[0]]

    values: dict[int, Tensor] = {}
    for step in last.path():
        function, state, arguments = step.call
        args, kwargs = mapped(Reference, real, arguments)
        if step in numbers:
            function, number = numbers[step]
            args = args[0], number
        with default_dtype_as(state[-1]), in_state(state):
            values |= step.named(RENAMING.get(function, function)(*args, **kwargs))
    return values
