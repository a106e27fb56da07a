"""For an axis whose length keeps changing: a few kernels serve all its lengths, so that few calls wait for NVRTC."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tma_transpose.heuristics.candidates import by_price, cheapest, legal_plans, plans_of, price
from tma_transpose.heuristics.memory import is_small
from tma_transpose.heuristics.pace import Pace
from tma_transpose.ir.integers import floor_power_of_two
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import RunKernel

OWN_KERNELS = 2  # for problems that differ in one length. Later lengths share a few.
# What a shared kernel may lose to a length's own. Such a call takes the host several times as long in any case.
SHARING_SECONDS = 5e-6
REUSE_SECONDS = 1.5e-6  # and what a kernel that is compiled may lose to a shared one that is not
NO_LOSS = 0.005  # of a copy's time, which is less than two runs differ by
SHARES_OF_L2 = {True: 1 / 2, False: 4}  # the typical problem's bytes at most, for small ones and for the others
MIN_TYPICAL_LENGTH = 4 * LINE_BYTES  # a tile would take a shorter axis whole


def shared_plan(problem: Problem, plans: list[Plan]) -> Plan:
    """Some method's best at a typical length, if this length gets the very same kernel from it and loses little.

    Otherwise the best of its own `plans` that are not compiled for this length alone.
    """
    own, tried = cheapest(plans), set()
    for _, typical in by_price(plans_of(_at_typical_length(problem, own), own.gpu)):
        if typical.params.method not in tried:
            tried.add(typical.params.method)
            for plan in legal_plans(problem, own.gpu, [typical.params]):
                if plan.kernel == typical.kernel and (price(plan) - price(own)) * Pace(own).seconds <= SHARING_SECONDS:
                    return plan
    general = [plan for plan in plans if not _holds_the_length(plan)]
    return cheapest(general) if general else own


def widened(problem: Problem, own: Plan) -> Plan:
    """A length's `own` plan, with a kernel that later lengths can take too, if that loses nothing."""
    general = (plan for plan in legal_plans(problem, own.gpu, [own.params]) if not _holds_the_length(plan))
    return next((plan for plan in general if price(plan) <= price(own) + NO_LOSS), own)


def reusing(problem: Problem, plan: Plan, compiled: Sequence[Plan]) -> Plan:
    """In place of `plan`, the cheapest that has the kernel of another length, if that loses next to nothing."""
    serving = [
        found
        for one in compiled
        for alike in _ways_to_take(problem, one)
        for found in legal_plans(alike, plan.gpu, [one.params])
        if found.kernel == one.kernel and (price(found) - price(plan)) * Pace(plan).seconds <= REUSE_SECONDS
    ]
    return cheapest(serving) if serving else plan


def _ways_to_take(problem: Problem, other: Plan) -> Iterator[Problem]:
    """As the other length was planned. A run kernel may also serve a length that is shorter than its tile."""
    yield replace(problem, changing_axis=other.problem.changing_axis)
    if isinstance(other.kernel, RunKernel):
        yield replace(problem, is_always_cut=True)


def _holds_the_length(plan: Plan) -> bool:
    axis = plan.problem.changing_axis
    assert axis is not None
    return isinstance(plan.kernel, RunKernel) and not plan.problem.is_cut(axis, plan.kernel.tile[axis])


def _at_typical_length(problem: Problem, own: Plan) -> Problem:
    """Round if this one fills whole sectors, and odd if not."""
    axis = problem.changing_axis
    assert axis is not None
    length = problem.sizes[axis]
    step = sum(problem.bytes_of(o) for o in problem.operands if o.strides[axis] and o.role != "mask") // length
    wanted = int(SHARES_OF_L2[is_small(problem, own.gpu)] * own.gpu.l2_bytes) // max(step, 1)
    is_odd = any(length * o.itemsize % SECTOR_BYTES for o in problem.operands if o.inner_axis == axis)
    typical = max(floor_power_of_two(wanted), MIN_TYPICAL_LENGTH) + is_odd

    def stretched(operand: Operand) -> Operand:
        """An axis that lies outside the changing one follows it."""
        inside = operand.strides[axis] * length
        strides = (s // length * typical if inside and s % inside == 0 else s for s in operand.strides)
        window = operand.window
        if window and inside:
            window = replace(window, elements=window.elements * typical // length)
        return replace(operand, strides=tuple(strides), window=window)

    sizes = *problem.sizes[:axis], typical, *problem.sizes[axis + 1 :]
    return replace(problem, sizes=sizes, operands=tuple(map(stretched, problem.operands)))
