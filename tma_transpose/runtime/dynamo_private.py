"""Every private name of Dynamo that the package uses. Importing it takes seconds, and only `fuse` does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo.eval_frame import _FrameAction, reset_code, set_eval_frame
from torch._dynamo import config
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import catch_errors_wrapper, compile_lock, convert_frame_assert
from torch._dynamo.eval_frame import always_optimize_code_objects
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.user_defined import UserDefinedClassVariable

__all__ = ["GraphBreak", "comptime", "set_eval_frame"]

Context = contextlib.AbstractContextManager[Any]


def frame_converter(backend: Callable[..., Any], on_change: Callable[[Any], None]) -> Callable[..., Any]:
    """It allows graph breaks, and raises where it cannot follow a frame. `on_change` gets each guard that fails."""
    return catch_errors_wrapper(convert_frame_assert(backend, one_graph=False), Hooks(guard_fail_fn=on_change))


def never_skip(code: CodeType) -> None:
    """Even with no tensor in its frame. `torch.compile` would mark it too, but also patch parts of torch."""
    always_optimize_code_objects[code] = True


def forget_graphs(code: CodeType) -> None:
    with compile_lock:
        reset_code(code)


@cache
def leave_frame(and_its_calls: bool = False) -> Any:
    """The answer with which Python runs this frame, and no mark stays on its code."""
    answer = ConvertFrameReturn(apply_to_code=False)
    if and_its_calls:
        answer.frame_exec_strategy.recursive_action = _FrameAction.SKIP
    return answer


@contextlib.contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    """With Dynamo's lock, and those of the settings that this version has."""
    with compile_lock, config.patch({name: value for name, value in settings.items() if hasattr(config, name)}):
        yield


def _wrapped(owner: type, method: str, wrapper: Callable[..., Any]) -> Context:
    """`wrapper` gets the method itself, and then its arguments."""
    own = getattr(owner, method)
    return patch.object(owner, method, lambda *args, **kwargs: wrapper(own, *args, **kwargs))


def calls_through(wrapper: Callable[..., None]) -> Context:
    """For each call that Dynamo meets: the tracer, the function and its arguments."""
    return _wrapped(InstructionTranslatorBase, "call_function", wrapper)


def steps_through(wrapper: Callable[..., Any]) -> Context:
    """For each instruction that Dynamo meets: the tracer."""
    return _wrapped(InstructionTranslatorBase, "step", wrapper)


def objects_through(wrapper: Callable[..., Any]) -> Context:
    """For each object from outside that Dynamo first uses: its builder, and the object."""
    return _wrapped(VariableBuilder, "__call__", wrapper)


def unread_object(variable: Any) -> Any:
    """The object from outside for which the variable stands, until Dynamo first uses it. Otherwise None."""
    return None if variable.is_realized() else variable.peek_value()


def read_as(tracer: Any, variable: Any, number: float) -> Any:
    """A new variable with that number's value, guarded by the unread one's object."""
    return VariableBuilder(tracer, variable.source).wrap_literal(number)


def guard_by(builder: Any, holds: Callable[[Any], bool], what: str) -> None:
    """The graph then serves only while that holds of the builder's object."""
    no_stack = (None,) * (torch.__version__ >= "2.11")
    builder.install_guards(lambda own, guard: own.get_guard_manager(guard).add_lambda_guard(holds, [what], *no_stack))


def with_every_ending(on_end: Callable[[set[int]], None]) -> Context:
    """Each graph break gives the backend a graph. Its reason has the ids of the outside objects that were written."""

    def end(own: Any, output: Any, tracer: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
        tracked = output.side_effects.id_to_variable.items()
        old = ((key, one) for key, one in tracked if type(one.mutation_type).__name__.endswith("Existing"))
        reason.written = {key for key, one in old if output.side_effects.is_modified(one)}
        on_end(reason.written)
        if reason.graph_break and not output.count_calls():
            output.graph.call_function(tuple)
        return own(output, tracer, reason, *args, **kwargs)

    return _wrapped(OutputGraph, "compile_subgraph", end)


@contextlib.contextmanager
def guarded_class_attributes() -> Iterator[None]:
    """Torch 2.11 takes a class's numbers, strings and methods for constants, with no guard."""

    def attribute(own: Any, owner: Any, tracer: Any, name: str) -> Any:
        found = own(owner, tracer, name)
        is_literal = type(found).__name__ == "ConstantVariable" and not found.source
        if is_literal and owner.source and not name.startswith("__"):
            return VariableBuilder(tracer, AttrSource(owner.source, name))(found.as_python_constant())
        return found

    def inline(own: Any, tracer: Any, function: Any, *arguments: Any) -> Any:
        is_plain = type(function).__name__ in ("UserFunctionVariable", "UserMethodVariable")
        # The source that it gives a descriptor's `__get__` does not exist.
        if is_plain and function.fn.__name__ != "__get__" and (source := function.get_source()):
            VariableBuilder(tracer, source)(function.fn)
        return own(tracer, function, *arguments)

    with contextlib.ExitStack() as stack:
        if "var_getattr" in vars(UserDefinedClassVariable):
            stack.enter_context(_wrapped(UserDefinedClassVariable, "var_getattr", attribute))
            stack.enter_context(_wrapped(InstructionTranslatorBase, "inline_user_function_return", inline))
        yield


def guards_on_plain_floats() -> Context:
    """Dynamo's guards would make a tensor of each float that changes, on every call."""
    return patch.dict(_get_closure_vars(), ___as_tensor=_Float)


def pass_plain_floats(graph: torch.fx.Graph) -> None:
    """The graph then gets such a float as it is, in the place where it expects a tensor.

    Dynamo would also convert NumPy's arrays and random numbers, which never reach a graph of ours.
    """
    for node in graph.find_nodes(op="placeholder"):
        node.meta["grapharg"].pass_arg_as_tensor = False


class _Float(float):
    item = float.__float__
