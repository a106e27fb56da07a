"""The handles that one call of a function holds, which become real tensors where it needs their values.

It is lent twins of its steps' handles, since those serve other calls and other threads.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from sys import getrefcount
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.steps import Handle, Step, listed, outside_inference_mode
from tma_transpose.pytorch.fusing.trees import mapped


def _count_alone() -> int:
    spares = [object()]
    lent = spares[0]
    return getrefcount(lent)


ALONE = _count_alone()  # the count of references to what one container and one variable hold, by Python's version


def new_handle(like: Tensor, may_differentiate: bool) -> Handle:
    with outside_inference_mode():
        handle = Handle.like(like, like.device)
    handle.key = like.key if type(like) is Handle else id(handle)
    handle.requires_grad = may_differentiate and (like.is_floating_point() or like.is_complex())
    return handle


def lend(step: Step, thread: int) -> Any:
    """The twins of this thread's last call, unless the function still holds one: that must not get a later value."""
    lent: Any = step.spares.get(thread)
    if type(lent) is Handle and getrefcount(lent) == ALONE:
        return lent
    is_reusable = isinstance(lent, (list, tuple)) and getrefcount(lent) == ALONE
    if not is_reusable or any(getrefcount(twin) > ALONE for twin in lent):
        lent = step.spares[thread] = mapped(Handle, lambda like: new_handle(like, like.requires_grad), step.result)
    return lent.copy() if type(lent) is list else lent  # the function may change a list


class Loans:
    """Of the steps up to `last`. It takes the twins from the tree, so only what the function still holds lives on."""

    def __init__(self, last: Step) -> None:
        self._lent = [
            (weakref.ref(twin), step)
            for step in last.path()
            for twin in listed(step.spares.pop(get_ident(), ()))
            if type(twin) is Handle
        ]

    def held(self) -> list[tuple[Handle, Step]]:
        return [(twin, step) for reference, step in self._lent if (twin := reference()) is not None]

    def kept(self) -> list[tuple[Handle, Step]]:
        """Once the function has ended."""
        if self.held():
            gc.collect()
        return self.held()

    def fill(self, values: dict[int, Tensor], inputs: Sequence[Tensor], name_of: Callable[[Handle], int]) -> None:
        """Each twin takes its value's place, in `values` too, so that views and gradients lead to it."""
        owners = {id(x): x for x in inputs}
        for twin, _ in self.held():
            value = values[name_of(twin)]
            if (owner := owners.setdefault(id(value), twin)) is not twin:  # as `broadcast_tensors` may give
                with torch.enable_grad():
                    value = owner.view_as(owner)
            del twin.key
            twin.become(value)
        self._lent.clear()
        values.update({key: owners.get(id(value), value) for key, value in values.items()})
