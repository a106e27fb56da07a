"""Problem -> TransposeParams -> a validated Plan."""

from dataclasses import replace

from tma_transpose.errors import KernelFault, ValidationError
from tma_transpose.heuristics import choose_params
from tma_transpose.heuristics.memory import size_class
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu, require_tma
from tma_transpose.planning.layout import laid_out
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.validators import validate


def make_plan(problem: Problem, gpu: Gpu, params: TransposeParams | None = None) -> Plan:
    require_tma(gpu)
    plan = laid_out(problem, choose_params(problem, gpu, params), gpu)
    try:
        validate(plan)
    except ValidationError as fault:
        if params in (None, TransposeParams()):
            raise KernelFault.to_report(fault, f"{gpu.name}, {problem}") from fault
        raise
    return plan


def plan_like(problem: Problem, model: Plan) -> Plan:
    """Makes the plan `model` again, from its own problem in symbols, and validates it.

    Its parameters are kept, since pricing the candidates takes thousands of steps. They serve one class of size.
    """
    problem = replace(problem, changing_axis=model.problem.changing_axis)
    plan = laid_out(problem, model.params, model.gpu)
    ours, models = (
        [(one.params, one.kernel, size_class(one.problem, one.gpu)) for one in whole.passes] for whole in (plan, model)
    )
    if ours != models:
        raise KernelFault.to_report("one shape has two plans", f"{model.gpu.name}, {problem}")
    *earlier, last = (replace(one, kernel=same.kernel) for one, same in zip(plan.passes, model.passes, strict=True))
    validate(plan := replace(last, earlier=tuple(earlier)))
    return plan
