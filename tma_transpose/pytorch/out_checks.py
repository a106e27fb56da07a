"""What `out=` must be, checked before anything is written."""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor

from tma_transpose.ir.problem import overlaps_itself, span
from tma_transpose.pytorch.portable import is_dtensor, require_tensor
from tma_transpose.runtime.signature import bytes_of, is_lazy


def check_out(x: Tensor, dims: list[int], out: Tensor, pad: bool, dtype: torch.dtype, name: str = "out") -> None:
    require_tensor(out, name)
    if pad:
        raise ValueError("pad=True sets the strides of a new output, and out= has its own. Give one of them.")
    if is_dtensor(x) or is_dtensor(out):
        raise ValueError("out= does not take a DTensor. Pass the local shards.")
    for what, found, wanted in (
        ("shape", tuple(out.shape), tuple(x.shape[dim] for dim in dims)),
        ("dtype", out.dtype, dtype),
        ("device", out.device, x.device),
    ):
        if found != wanted:
            raise ValueError(f"{name} has {what} {found}, and the result has {wanted}")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise ValueError("out= has no gradient, and a tensor requires one. Drop out=, or use torch.no_grad().")


def refuse_overlap(out: Tensor, name: str = "out") -> None:
    if out.numel() and overlaps_itself(out.shape, out.stride()):
        raise ValueError(f"{name} has strides {out.stride()}, under which its elements may share memory")


def refuse_shared_memory(written: dict[str, Tensor], bytes_of: Callable[[Tensor], range | slice] = bytes_of) -> None:
    ranges = {}
    for name, tensor in written.items():
        refuse_overlap(tensor, name)
        if is_lazy(tensor):
            raise ValueError(f"{name} is a lazily negated view. Pass a plain tensor.")
        if tensor.numel() and not tensor.is_meta:
            ranges[name] = bytes_of(tensor)
    for (first, one), (second, other) in combinations(ranges.items(), 2):
        if one.start < other.stop and other.start < one.stop:
            raise ValueError(f"{first} and {second} overlap or interleave in memory, and both are written")


def _bytes_in_storage(tensor: Tensor) -> slice:
    """Its ends may be symbolic."""
    start = tensor.storage_offset() * tensor.itemsize
    return slice(start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize)


@torch.library.custom_op("tma_transpose::check_targets", mutates_args=())
def check_targets(names: str, targets: Sequence[Tensor]) -> None:
    """For targets that are written by a copy. Only the tracer's tensors show their storage, so it checks those."""


@check_targets.register_fake
def _check_traced_targets(names: str, targets: Sequence[Tensor]) -> None:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    by_storage: dict[torch.UntypedStorage, dict[str, Tensor]] = {}
    for name, target in zip(names.split(), targets, strict=False):
        if not free_unbacked_symbols(target):  # a layout that depends on values cannot be compared
            by_storage.setdefault(target.untyped_storage(), {})[name] = target
    for written in by_storage.values():
        refuse_shared_memory(written, _bytes_in_storage)
