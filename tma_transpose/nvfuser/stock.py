"""Stock nvFuser, without its race on a transpose that is written in place, or its crash on a cache that never ran."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from tma_transpose.nvfuser.environment import OPTION
from tma_transpose.nvfuser.native import ir, nv, working_on


@dataclass(frozen=True)
class OutOfPlace:
    """The same fusion with a new tensor for every output."""

    definition: Any
    targets: list[tuple[int | None, bool]]  # for each output: the input that it overwrites, and whether it is returned


_out_of_place: WeakKeyDictionary[Any, OutOfPlace | None] = WeakKeyDictionary()
_stock_shardings: Callable[[Any], Any] = nv.FusionExecutorCache.get_output_shardings
bypassed: WeakSet[Any] = WeakSet()  # the executor caches that stock nvFuser may never have run


def execute_stock(fd: Any, inputs: list[Any], execute: Callable[..., list[torch.Tensor]]) -> list[torch.Tensor]:
    if hasattr(fd, "fec") and fd not in _out_of_place:
        _out_of_place[fd] = _without_aliases(fd.fusion)
    if (safe := _out_of_place.get(fd)) is None:
        return execute(fd, inputs)
    bypassed.add(fd.fec)
    flat = [part for item in inputs for part in (item if isinstance(item, list | tuple) else [item])]
    # A result may be a view of an input, so all are read before any input is overwritten.
    results = [
        result if target is None else result.clone()
        for result, (target, _) in zip(execute(safe.definition, inputs), safe.targets, strict=True)
    ]
    for place, (target, _) in enumerate(safe.targets):
        if target is not None:
            flat[target].data.copy_(results[place])
            results[place] = flat[target]
    if hasattr(safe.definition, "fake_inputs"):
        fd.fake_inputs = safe.definition.fake_inputs
    return [result for result, (_, is_returned) in zip(results, safe.targets, strict=True) if is_returned]


def _without_aliases(original: Any) -> OutOfPlace | None:
    """None unless the fusion both permutes and writes in place."""
    with working_on(original):
        copies = (e.output(0) for e in ir.exprs(original) if ir.op_name(e) == "LoadStoreOp")
        permutes = any(result.is_tensor() and result.has_root() for result in copies)
        if not permutes or all(ir.overwritten_input(original, output) is None for output in original.outputs()):
            return None
        fusion = ir.copy_fusion(original)
    with working_on(fusion):
        names, outputs = [ir.name(value) for value in fusion.inputs()], fusion.outputs()
        overwritten = [ir.overwritten_input(fusion, output) for output in outputs]
        places = [None if target is None else names.index(ir.name(target)) for target in overwritten]
        targets = [(place, ir.is_returned(fusion, output)) for place, output in zip(places, outputs, strict=True)]
        for output in outputs:
            ir.remove_output(fusion, output)
        for output, place in zip(outputs, places, strict=True):
            if place is not None:
                output.set_memory_type(nv.MemoryType.local)
            fusion.add_output(output if place is None else nv.ops.set(output))
    definition = nv.FusionDefinition()
    definition._fusion = fusion
    return OutOfPlace(definition, targets)


def output_shardings(cache: Any) -> Any:
    """Stock nvFuser reads them from its last run, and ends the process if there was none."""
    if cache in bypassed:
        try:
            cache.get_most_recent_scheduled_ir()
        except RuntimeError as error:
            raise RuntimeError(
                f"the `{OPTION}` option took this fusion, so nvFuser has no shardings for it. "
                "Execute it once without the option."
            ) from error
    return _stock_shardings(cache)
