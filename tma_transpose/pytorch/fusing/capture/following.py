"""Has Dynamo follow a function's Python, and hands each of its graphs to a runner.

Dynamo is entered directly. `torch.compile` would cost more than an eager call, and share its limits with the user's.
"""

import contextlib
import functools
import inspect
import itertools
import re
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import fx
from torch.utils.module_tracker import ModuleTracker

from tma_transpose.errors import AlwaysNew, Unsupported
from tma_transpose.pytorch.fusing.capture.graphs import (
    LIBRARIES,
    PACKAGE,
    TORCH,
    TracedGraph,
    first_lines,
    uses_streams,
)
from tma_transpose.pytorch.fusing.capture.like_eager import following_like_eager
from tma_transpose.pytorch.fusing.planners import Planner
from tma_transpose.pytorch.fusing.programs import Program
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.segments import assembled, runner
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime import dynamo_private as dynamo
from tma_transpose.runtime.dynamo_private import set_eval_frame
from tma_transpose.runtime.torch_private import are_hooks_allowed, is_watched, saved_tensor_hooks

MOST_CAPTURES = 64  # calls of one fused function on which Dynamo follows the same code anew
MOST_FORGETTINGS = 4
REMEMBERED_CODES = 256
# Its own, and those that it meets in the function. Python then runs the frame, and raises the user's in their place.
DYNAMOS_ERRORS = RuntimeError, AssertionError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError
SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
UNFOLLOWED = PACKAGE, f"{TORCH}optim/", f"{TORCH}fx/_symbolic_trace.py"  # nor is what they call

# The follower of the present call, and the refusals that it has met.
CURRENT: ContextVar[tuple["Follower", list[Exception]] | None] = ContextVar("tma_transpose", default=None)


def note(refusal: Exception) -> None:
    if current := CURRENT.get():
        current[1].append(refusal)


class Follower:
    def __init__(self, fn: Callable[..., Any], planner: Planner) -> None:
        self._copy, self._entry = _entry_to(fn)
        self._copied = fn if _is_users(fn.__func__ if isinstance(fn, MethodType) else fn) else None
        self._name, self._planner = getattr(fn, "__name__", type(fn).__name__), planner
        self._runners: dict[tuple[TracedGraph, bool, bool], Program] = {}
        self._changes_objects = False
        self._captures: Counter[CodeType] = Counter()
        self._forgotten: Counter[CodeType] = Counter()
        self._last_capture: dict[CodeType, list[Exception]] = {}  # the call that made it
        self._left: dict[CodeType, tuple[Exception, list[Exception]]] = {}  # to Python: why, and in which call

    def is_outdated(self) -> bool:
        """Reloading a module, as IPython does, gives its functions new code and defaults."""
        if (fn := self._copied) is None:
            return False
        has_defaults = fn.__defaults__ is self._entry.__defaults__ and fn.__kwdefaults__ is self._entry.__kwdefaults__
        return fn.__code__ is not self._copy.owners[0] or not has_defaults

    def follow(self, args: Any, kwargs: dict[str, Any], refusals: list[Exception]) -> Any:
        """Calls the function, and adds what is refused on the way to `refusals`."""
        # A checkpoint's second pass stops at its last saved tensor, and Dynamo writes objects only after its graph.
        may_be_stopped = self._changes_objects and saved_tensor_hooks() is not None and ModuleTracker().is_bw
        token, prior = CURRENT.set((self, refusals)), set_eval_frame(None if may_be_stopped else _on_frame)
        try:
            return self._entry(*args, **kwargs)
        except BaseException as error:
            set_eval_frame(None)
            # What Dynamo could not follow may have been this very error, and the next call's inputs may be good.
            self._left = {code: left for code, left in self._left.items() if left[1] is not refusals}
            if isinstance(error, DYNAMOS_ERRORS):
                self._forget_graphs_of(refusals)
            raise
        finally:
            set_eval_frame(prior)
            CURRENT.reset(token)

    def _forget_graphs_of(self, call: list[Exception]) -> None:
        """A graph that ends at a callee's error has no guards on what caused it. Some functions raise often, though."""
        for code, made_by in list(self._last_capture.items()):
            if made_by is call and self._forgotten[code] < MOST_FORGETTINGS:
                self._forgotten[code] += 1
                dynamo.forget_graphs(code)

    def run(self, graph: TracedGraph, args: Any) -> Any:
        key = graph, saved_tensor_hooks() is not None, are_hooks_allowed()  # a recording needs some of its own
        return (self._runners.get(key) or self._new_runner(key))(*args)

    def _new_runner(self, key: tuple[TracedGraph, bool, bool]) -> Program:
        graph, has_hooks, _ = key
        self._changes_objects |= graph.changes_objects
        run = runner([graph.nodes], graph.inputs, graph.results, graph.module, self._planner, keeps_order=has_hooks)
        if graph.ending and self._planner.gives_verdict:
            run = functools.partial(_ending_in, Unsupported(graph.ending), run)
        if any(calls.name_of(node).startswith(("_enter_", calls.GRAD_MODE)) for node in graph.nodes):
            run = functools.partial(_unwinding, run)
        return self._runners.setdefault(key, run)

    def capture(self, frame: Any, entries: Any, state: Any, refusals: list[Exception]) -> Any:
        """For a frame that none of its code's earlier graphs fits."""
        code = frame.f_code
        if code in self._left:
            refusals.append(self._left[code][0])
            return dynamo.leave_frame()
        if is_watched() or not (self._planner.gives_verdict or _has_any_kernels()):
            return dynamo.leave_frame(and_its_calls=True)
        is_new_call = self._last_capture.get(code) is not refusals
        if entries is None:  # also after torch.compiler.reset
            del self._captures[code]
        elif is_new_call and self._captures[code] >= MOST_CAPTURES:
            return self._give_up(code, refusals)
        try:
            with following_like_eager():
                answer = _converter()(frame, entries, state)
        except DYNAMOS_ERRORS as error:
            return self._leave(code, first_lines(getattr(error, "inner_exception", error)) or repr(error), refusals)
        if answer.guarded_code is not None:
            self._captures[code] += is_new_call
            self._last_capture[code], self._copy.captures = refusals, self._copy.captures + 1
        elif code is self._copy.code or (entries is not None and answer.apply_to_code):
            return self._leave(code, "it cannot trace this Python", refusals)
        return answer

    def _leave(self, code: CodeType, cause: str, refusals: list[Exception]) -> Any:
        refusals.append(Unsupported(f"Dynamo does not follow {self._described(code)}: {cause}"))
        self._left[code] = refusals[-1], refusals
        return dynamo.leave_frame()

    def _give_up(self, code: CodeType, refusals: list[Exception]) -> Any:
        """The graphs so far still serve."""
        cause = f"Dynamo has followed {self._described(code)} {MOST_CAPTURES} times"
        refusals.append(AlwaysNew(f"{cause}, since this keeps changing: {_LAST_CHANGE.get(code, 'its inputs')}"))
        self._left[code] = refusals[-1], []
        return dynamo.leave_frame()

    def _described(self, code: CodeType) -> str:
        if code.co_filename.startswith(PACKAGE):
            return f"`{self._name}`"
        name = re.sub(rf"torch_dynamo_resume_in_|^{COPY}|(?<=_){COPY}|_at_\d+", "", code.co_name)
        return f"`{name}` at {code.co_filename}:{code.co_firstlineno}"


def _on_frame(frame: Any, cache_entry: Any, frame_state: Any) -> Any:
    """Dynamo files a graph under this function, so all fused functions share those of the same code."""
    code, current = frame.f_code, CURRENT.get()
    if current is None or (code.co_filename.startswith(UNFOLLOWED) and not code.co_name.startswith(COPY)):
        return dynamo.leave_frame(and_its_calls=True)
    if code.co_flags & SUSPENDING:
        return dynamo.leave_frame()
    return current[0].capture(frame, cache_entry, frame_state, current[1])


@functools.cache
def _converter() -> Any:
    return dynamo.frame_converter(_backend, _note_change)


_LAST_CHANGE: dict[CodeType, str] = {}


def _note_change(failure: Any) -> None:
    _LAST_CHANGE.clear()
    _LAST_CHANGE[failure.orig_code] = " ".join(failure.reason.partition(": ")[2].partition("\n")[0].split())


def _backend(module: fx.GraphModule, _: Any) -> Program:
    if uses_streams(module):
        raise Unsupported("it chooses a stream or records an event, which Dynamo's graph would not")
    dynamo.pass_plain_floats(module.graph)
    graph = TracedGraph(module)

    def run(*args: Any) -> Any:
        if (current := CURRENT.get()) is None:  # a stance of torch.compile's takes any graph that it finds
            return assembled(graph.nodes, graph.inputs, graph.results, module)(*args)
        return current[0].run(graph, args)

    return run


def _has_any_kernels() -> bool:
    cards = (torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available()))
    return any(map(has_kernels, itertools.chain([torch.device("cpu")], cards)))


def _ending_in(refusal: Exception, run: Program, *args: Any) -> Any:
    results = run(*args)
    note(refusal)
    return results


def _unwinding(run: Program, *args: Any) -> Any:
    """A graph enters and leaves contexts by plain calls, so an error between two would leave one open."""
    is_grad_enabled = torch.is_grad_enabled()
    try:
        return run(*args)
    except BaseException as error:
        with contextlib.ExitStack() as contexts:
            contexts.callback(torch.set_grad_enabled, is_grad_enabled)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if frame.f_code.co_filename.startswith("<eval_with_key>"):
                    for value in frame.f_locals.values():
                        if isinstance(value, torch.autocast | torch.inference_mode) or "InferenceMode" in str(
                            type(value)
                        ):
                            contexts.push(value)
        raise


COPY = "fused_"


@dataclass
class _Copy:
    """Of a function's code. Dynamo keeps its graphs, its limits and what it has seen change on that, not the user's."""

    code: CodeType
    owners: Any  # they keep the ids in its key from being used again
    captures: int = 0


_COPIES: OrderedDict[tuple[int, int], _Copy] = OrderedDict()


def _entry_to(fn: Any) -> tuple[_Copy, Callable[..., Any]]:
    if isinstance(fn, MethodType) and _is_users(fn.__func__):
        shared, unbound = _entry_to(fn.__func__)
        return shared, MethodType(unbound, fn.__self__)

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    own: Any = fn if _is_users(fn) else call
    # Never the function itself, which may hold a model.
    owners = (fn.__code__, fn.__globals__) if own is fn else (getattr(inspect.unwrap(fn), "__code__", type(fn)), None)
    key = id(owners[0]), id(owners[1])
    if (copy := _COPIES.get(key)) is None or copy.captures >= MOST_CAPTURES:
        name = COPY + (own.__code__.co_name if own is fn else getattr(fn, "__name__", type(fn).__name__))
        copy = _COPIES[key] = _Copy(own.__code__.replace(co_name=name), owners)
        dynamo.never_skip(copy.code)
        if len(_COPIES) > REMEMBERED_CODES:
            _COPIES.popitem(last=False)
    entry = FunctionType(copy.code, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
    entry.__kwdefaults__ = own.__kwdefaults__
    return copy, entry


def _is_users(fn: Any) -> bool:
    """A plain function, which is none of torch's and carries no mark for Dynamo."""
    is_marked = any(name.startswith("_torchdynamo") for name in getattr(fn, "__dict__", ()))
    return type(fn) is FunctionType and not (is_marked or fn.__code__.co_filename.startswith(LIBRARIES))
