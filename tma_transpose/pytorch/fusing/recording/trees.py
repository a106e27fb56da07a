"""A call's arguments, in their lists, tuples and dicts. PyTorch's pytree would take half the time of a recording."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def mapped(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """With `function` applied to each leaf of this kind."""
    if (own := type(tree)) is tuple or own is list:
        return own([mapped(kind, function, item) for item in tree])
    if isinstance(tree, kind):
        return function(tree)
    if own is dict:
        return {key: mapped(kind, function, item) for key, item in tree.items()}
    if own is slice:
        return slice(*mapped(kind, function, (tree.start, tree.stop, tree.step)))
    if not isinstance(tree, tuple | list):
        return tree
    # Named tuples keep their fields, and `new` tells a Size from a tuple. A user's constructor may take anything.
    plain = list if isinstance(tree, list) else tuple
    make = own if own.__module__ in ("torch", "torch.return_types") else getattr(own, "_make", plain)
    return make([mapped(kind, function, item) for item in tree])


def leaves(kind: Any, tree: Any) -> Iterator[Any]:
    """Those of this kind."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list | Mapping):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(kind, item)
