"""Problem -> TransposeParams -> a validated Plan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tma_transpose.errors import KernelFault, RejectedParams, Unsupported, ValidationError
from tma_transpose.heuristics import choose_params
from tma_transpose.heuristics.changing import OWN_KERNELS, reusing, widened
from tma_transpose.heuristics.memory import size_class
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu, require_tma
from tma_transpose.planning.layout import laid_out
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.validators import validate


def make_plan(
    problem: Problem,
    gpu: Gpu,
    params: TransposeParams | None = None,
    spills: Callable[[Plan], bool] = lambda _: False,
    compiled: Sequence[Plan] = (),
) -> Plan:
    """Without `params` it takes no kernel that `spills`, and prefers that of a plan which is `compiled` already.

    While only a few are `compiled`, the axis is not yet known to keep changing, and a length gets its own parameters.
    """
    require_tma(gpu)
    is_early = 0 < len(compiled) < OWN_KERNELS
    planned = replace(problem, changing_axis=None) if is_early else problem
    plan = laid_out(planned, choose_params(planned, gpu, params), gpu)
    if params not in (None, TransposeParams()):
        try:
            validate(plan)
        except ValidationError as cause:
            raise RejectedParams(f"{cause}. The parameters were {params!r}") from None
        return plan
    preferred = plan
    if not problem.recipe and all(plan.kernel != one.kernel for one in compiled):
        preferred = widened(problem, plan) if is_early else reusing(problem, plan, compiled)
    for one in chain([preferred, plan], _roomier(planned, plan)):
        if not spills(_checked(one)):
            return one
    raise Unsupported("its kernel would spill registers to local memory")


def _roomier(problem: Problem, plan: Plan) -> Iterator[Plan]:
    """Plans that leave each thread more registers, or give it fewer elements."""

    def having(**fields: Any) -> Plan:
        return laid_out(problem, choose_params(problem, plan.gpu, TransposeParams(**fields)), plan.gpu)

    if problem.recipe:
        yield from (having(resident_blocks=n) for n in (3, 2, 1) if n < (plan.params.resident_blocks or 4))
        return
    yield having(method="registers")
    tile: dict[str, int] = {}
    while True:
        yield (narrow := having(method="registers", sub_tile_width=1, **tile))
        if narrow.params.chunks_per_thread == 1:
            return
        tile = {side: getattr(narrow.params, side) for side in ("tile_size2", "tile_size1")}
        tile[max(tile, key=tile.__getitem__)] //= 2  # the longer side


def _checked(plan: Plan) -> Plan:
    try:
        validate(plan)
    except ValidationError as fault:
        raise KernelFault.to_report(fault, f"{plan.gpu.name}, {plan.problem}") from fault
    return plan


def plan_like(problem: Problem, model: Plan) -> Plan:
    """Makes the plan `model` again, from its own problem in symbols, and validates it.

    Its parameters are kept, since pricing the candidates takes thousands of steps. They serve one class of size.
    """
    problem = replace(problem, changing_axis=model.problem.changing_axis, is_always_cut=model.problem.is_always_cut)
    plan = laid_out(problem, model.params, model.gpu)
    ours, models = (
        [(one.params, one.kernel, size_class(one.problem, one.gpu)) for one in whole.passes] for whole in (plan, model)
    )
    if ours != models:
        raise KernelFault.to_report("one shape has two plans", f"{model.gpu.name}, {problem}")
    *earlier, last = (replace(one, kernel=same.kernel) for one, same in zip(plan.passes, model.passes, strict=True))
    validate(plan := replace(last, earlier=tuple(earlier)))
    return plan
