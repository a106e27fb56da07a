"""A call's arguments, in their lists, tuples and dicts. PyTorch's pytree would take half the time of a recording."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """With `function` applied to each leaf of this kind."""
    if (own := type(tree)) is tuple or own is list:
        return own([mapped(kind, function, item) for item in tree])
    if own is dict:
        return {key: mapped(kind, function, item) for key, item in tree.items()}
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple | list):
        return tree
    # Named tuples keep their fields, and `new` tells a Size from a tuple. A user's constructor may take anything.
    make = own if own.__module__ in ("torch", "torch.return_types") else getattr(own, "_make", tuple)
    return make([mapped(kind, function, item) for item in tree])


def tensors_in(args: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for item in (*args, *kwargs.values()):
        if isinstance(item, tuple | list):
            yield from tensors_in(item, {})
        elif isinstance(item, Tensor):
            yield item
