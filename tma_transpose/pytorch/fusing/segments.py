"""Runs a graph: each run of our operations as kernels, and every other call as it stands."""

import operator
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from tma_transpose.errors import CannotWrite, InvalidParams, KernelFault, NoKernels, SetupError, Unsupported
from tma_transpose.pytorch.fusing.capture.splitting import Run, Split
from tma_transpose.pytorch.fusing.forward import Forward, MustEnd
from tma_transpose.pytorch.fusing.planners import Inspector, Planner
from tma_transpose.pytorch.fusing.programs import Key, Program, Programs
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.recording.interpreting import State
from tma_transpose.runtime.torch_private import is_observed, past_checkpoints


def runner(
    pieces: Sequence[Sequence[fx.Node]],
    inputs: Sequence[fx.Node],
    results: Any,
    root: torch.nn.Module,
    planner: Planner,
    keeps_order: bool,
) -> Program:
    """A function from `inputs` to `results`. No run of it spans two pieces."""
    splits = [Split(nodes, planner, keeps_order) for nodes in pieces]
    steps, refusals = list[Any](), [refusal for split in splits for refusal in split.refusals]
    for step in (step for split in splits for step in split.steps):
        if isinstance(step, fx.Node):
            steps.append(step)
            continue
        if not step.is_faster:
            cause = "eager's own kernel is as fast. Pass strict=True to use ours"
            refusals.append(NoKernels(f"{calls.described(step.last)}: {cause}"))
        steps += [Segment(step, root, planner, keeps_order)] if step.is_faster or planner.only_asks else step.nodes
    run = assembled(steps, inputs, results, root)
    return partial(_noting, planner.note, refusals, run) if refusals and planner.gives_verdict else run


def _noting(note: Callable[[Exception], None], refusals: Sequence[Exception], run: Program, *args: Any) -> Any:
    for refusal in refusals:
        note(refusal)
    return run(*args)


def assembled(steps: Sequence[Any], inputs: Sequence[fx.Node], results: Any, root: torch.nn.Module) -> Program:
    """As Python code, which lets go of each tensor after its last use."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{place}") for place, node in enumerate(inputs)}
    for step in steps:
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            if step.target is operator.pow:  # fx would write `-1 ** n` for `(-1) ** n`
                copies[step].target = pow
        else:
            made = graph.call_function(step.run, tuple(copies[node] for node in step.inputs))
            copies |= {x: graph.call_function(operator.getitem, (made, at)) for at, x in enumerate(step.results)}
    graph.output(fx.node.map_arg(results, copies.__getitem__))
    forward: Program = fx.GraphModule(root, graph).forward
    return forward


class Segment:
    """A run, with a program for each signature of its inputs. Where it has none, its halves may."""

    def __init__(
        self,
        run: Run,
        root: torch.nn.Module,
        planner: Planner,
        keeps_order: bool = False,
        state: State | None = None,
    ) -> None:
        self._run, self._root, self._planner, self._keeps_order = run, root, planner, keeps_order
        self._forward = Forward(run.nodes, run.rewritten, planner, state)
        self.inputs, self.results = self._forward.inputs, self._forward.results
        refusals = Unsupported, SetupError, KernelFault
        self._cuts: dict[int, Program] = {}
        self._programs = Programs(self._forward.record, self._link, self._refused, refusals)

    def run(self, *args: Any) -> Any:
        if is_observed():
            with past_checkpoints():
                if not is_observed():
                    return self.run(*args)
            return self._eagerly(*args)
        program = self._programs[self._forward.key_of(args)]
        try:
            return program(*args)
        except CannotWrite as refusal:
            program = self._cut_at_a_write() or self._refused(Unsupported(*refusal.args))
        return program(*args)

    def _link(self, schedule: Any, key: Key) -> Program:
        if not self._forward.is_dry(key):
            return self._forward.link(schedule, key)
        if not isinstance(planner := self._planner, Inspector):
            return self._eagerly
        program, kernels = self._forward.link_dry(schedule)

        def inspected(*args: Any) -> Any:
            program(*args)
            (planner.kernels if self._run.is_faster else planner.slower).extend(kernels)
            return self._eagerly(*args)

        return inspected

    def _cut_at_a_write(self) -> Program | None:
        """After the middle one, or before a lone one that comes last. So the chains around them stay whole."""
        last, writes = len(self._run.nodes) - 1, self._run.writes
        return self._cut_at(min(writes[(len(writes) - 1) // 2] + 1, last)) if writes and last else None

    def _refused(self, refusal: Exception) -> Program:
        if isinstance(refusal, MustEnd):
            return self._cut_at(refusal.args[0])
        if type(refusal) is Unsupported and len(self._run.nodes) > 1:
            return self._cut_at(len(self._run.nodes) // 2)
        is_ours = isinstance(refusal, Unsupported) and not isinstance(refusal, InvalidParams)
        kept = type(refusal)(f"{calls.described(self._run.last)}: {refusal}") if is_ours else copy(refusal)
        return partial(_noting, self._planner.note, [kept], self._eagerly)  # a traceback would hold tensors

    @cached_property
    def _eagerly(self) -> Program:
        return assembled(self._run.nodes, self.inputs, self.results, self._root)

    def _cut_at(self, place: int) -> Program:
        if place not in self._cuts:
            pieces = self._run.nodes[:place], self._run.nodes[place:]
            self._cuts[place] = runner(pieces, self.inputs, self.results, self._root, self._planner, self._keeps_order)
        return self._cuts[place]
