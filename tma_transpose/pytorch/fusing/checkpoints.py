"""A checkpoint's recomputation must save the tensors that its forward pass saved, and a kernel saves others than eager.

So a call that ran eagerly there, as one that builds a cache does, runs eagerly again, though the cache now exists.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary


@dataclass
class Turn:
    """One call in a checkpoint."""

    is_eager: bool = False


class Turns:
    """Those of one function, for as long as their checkpoints live."""

    def __init__(self) -> None:
        self._taken: WeakKeyDictionary[Any, list[Turn]] = WeakKeyDictionary()
        self._to_repeat: WeakKeyDictionary[Any, Iterator[Turn]] = WeakKeyDictionary()

    def next(self, checkpoint: Any, recomputation: Any) -> Turn:
        taken = self._taken.setdefault(checkpoint, [])
        if recomputation is not None:
            return next(self._to_repeat.setdefault(recomputation, iter(taken)), Turn())
        taken.append(Turn())
        return taken[-1]
