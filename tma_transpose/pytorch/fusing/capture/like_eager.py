"""Keeps Dynamo from what it does otherwise than eager PyTorch, for as long as it follows a function of ours."""

import contextlib
import inspect
import logging
import random
import warnings
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from tma_transpose.pytorch.fusing.capture import scalars, texts
from tma_transpose.pytorch.fusing.capture.graphs import LIBRARIES, TORCH
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.portable import is_being_fused
from tma_transpose.runtime import dynamo_private as dynamo
from tma_transpose.runtime.dispatcher_private import with_modes

SETTINGS = {
    # Guards that Dynamo leaves out for speed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    # Calls that it would replace with others.
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    "enable_dynamo_decompositions": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "capture_profiler_record_function": False,
    "trace_autograd_ops": False,
    "optimize_ddp": False,
    "do_not_emit_runtime_asserts": True,  # that pass also rewrites arithmetic on floats as if it were exact
    # Numbers and sizes that change share a graph, and the follower has a limit of its own.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "allow_unspec_int_on_nn_module": True,
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 1024,
    "error_on_recompile": False,
    "disable": False,
    "allow_empty_graphs": True,  # each says why it ends
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
}
LOGS = "torch._dynamo", "torch._subclasses.fake_tensor", "torch._logging", "torch._guards"
# Libraries take other ways when they hear a yes: transformers then gives attention a mask, and so a slower kernel.
ASKING = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting
LAYERS = f"{TORCH}nn/"
# Their handlers raise again, or catch only what no tensor operation raises, such as the end of an iterator.
HARMLESS_TRIES = "torch.nn.", "torch._dynamo.polyfills", "einops."
# It writes an array while it follows the function, draws from a generator's old state, only notes a stream, and
# changes an optimizer's settings.
MISREAD = np.ndarray, np.generic, random.Random, torch.Stream, torch.Event, torch.optim.Optimizer
NAMED_TUPLES_MAKER = vars(namedtuple("Any", ()))["_make"].__func__.__code__
MULTIPLY_IN_PLACE = 18  # among the operations of BINARY_OP
OF_AUTOGRAD = "requires_grad", "grad_fn", "is_leaf"
ON_DTYPES = torch.can_cast, torch.result_type  # it would take their answers for tensors
# These do nothing, or the follower leaves them after an error.
CONTEXTS_IN_GRAPHS = "GradMode", "InferenceMode", "AutocastMode", "Null", "Profiler", "FxTracebackAnnotate"
MOST_LENGTHS, REMEMBERED_OBJECTS = 3, 4096
PURE_CACHES = "torch", "einops"
FACTORIZATIONS = "cholesky", "inv", "inverse", "solve", "eig", "eigh", "eigvalsh", "svd", "lu_factor", "lstsq"


@contextlib.contextmanager
def following_like_eager() -> Iterator[None]:
    """Dynamo's lock keeps the user's own `torch.compile` from seeing any of this."""
    with (
        dynamo.configured(SETTINGS),
        dynamo.calls_through(_call),
        dynamo.steps_through(_step),
        dynamo.objects_through(_object),
        dynamo.guarded_class_attributes(),
        dynamo.guards_on_plain_floats(),
        dynamo.with_every_ending(_note_written),
        with_modes(),  # a caller's `no_dispatch` would turn off its fake tensors
        _quietly(),
    ):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Its advice is for users of `torch.compile`. TORCH_LOGS still turns it on."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, LOGS):
            if logger.getEffectiveLevel() >= logging.WARNING:
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


def _step(step: Callable[..., Any], tracer: Any) -> Any:
    before = len((graph := tracer.output.graph).nodes)
    instruction = tracer.instructions[tracer.instruction_pointer or 0]
    scalars.convert_operands(tracer, instruction)
    texts.fix_operands(tracer, instruction)
    _refuse_misread_instruction(tracer, instruction)
    goes_on = step(tracer)
    made = [node for node in _newest(graph, before) if node.op.startswith("call") and not calls.changes_state(node)]
    if made and goes_on and graph is tracer.output.root_tracer.graph and _is_in_a_try(tracer):
        raise dynamo.GraphBreak("an error in a fused kernel would skip this `try` or `with`")
    if made and made[0].target is getattr and calls.is_recordable(made[0]) and tracer.stack:
        tracer.stack[-1].source = None  # or `x.T` would be taken again after the graph, in that grad mode
    return goes_on


def _refuse_misread_instruction(tracer: Any, instruction: Any) -> None:
    name, kinds = instruction.opname, [type(one).__name__ for one in tracer.stack[-2:]]
    if name == "INPLACE_MULTIPLY" or (name, instruction.arg) == ("BINARY_OP", MULTIPLY_IN_PLACE):
        if type(tracer.stack[-2].realize()).__name__ == "ListVariable":
            raise dynamo.GraphBreak("torch 2.11 would not repeat a list in place")
    elif (name, instruction.argval) == ("LOAD_ATTR", "_base"):
        raise dynamo.GraphBreak("Dynamo would take `_base` for a tensor that shares no memory with the view")
    elif name == "LOAD_ATTR" and instruction.argval in OF_AUTOGRAD and _has_enabled_grad(tracer):
        raise dynamo.GraphBreak("Dynamo takes inference mode for `no_grad`, so `enable_grad` would seem to end it")
    elif name == "RETURN_VALUE" and tracer.parent is None and kinds[-1:] == ["LocalGeneratorObjectVariable"]:
        raise dynamo.GraphBreak("Dynamo would run a generator to its end before it returns it")


def _has_enabled_grad(tracer: Any) -> bool:
    """In a graph that began without, or that has entered inference mode."""
    changes = [node for node in tracer.output.graph.nodes if calls.changes_state(node)]
    began_without = next((node.args[0] for node in changes if calls.name_of(node) == calls.GRAD_MODE), False)
    return torch.is_grad_enabled() and (began_without or any("inference" in calls.name_of(node) for node in changes))


def _newest(graph: torch.fx.Graph, before: int) -> Iterator[torch.fx.Node]:
    return islice(reversed(graph.nodes), max(len(graph.nodes) - before, 0))


def _is_in_a_try(tracer: Any) -> bool:
    """Or one of its callers is."""
    while tracer is not None:
        handlers = {id(block.target) for block in tracer.block_stack}
        entry = getattr(tracer.current_instruction, "exn_tab_entry", None)
        while entry is not None:  # from Python 3.11 on. A comprehension has a handler too, of another kind.
            if entry.target.opname == "PUSH_EXC_INFO":
                handlers.add(id(entry.target))
            entry = entry.target.exn_tab_entry
        contexts = (one.ctx for one in tracer.stack if type(one).__name__ == "WithExitFunctionVariable")
        harmless = sum(type(context).__name__.startswith(CONTEXTS_IN_GRAPHS) for context in contexts)
        if len(handlers) > harmless and not tracer.f_globals.get("__name__", "").startswith(HARMLESS_TRIES):
            return True
        tracer = tracer.parent
    return False


_LENGTHS: dict[int, set[int]] = {}  # by the id of an object that a function writes: those at which Dynamo met it


def _note_written(ids: set[int]) -> None:
    if len(_LENGTHS) > REMEMBERED_OBJECTS:
        _LENGTHS.clear()
    _LENGTHS.update((key, set()) for key in ids - _LENGTHS.keys())


def _object(build: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Python runs the steps that use an object of which Dynamo's model is wrong, or holds for one call only."""
    if type(value) is float and not value:  # Dynamo's guards and symbols take -0.0 for 0.0
        dynamo.guard_by(builder, lambda zero: repr(zero) == repr(value), "the sign of a zero")
        with dynamo.configured({"specialize_float": True}):
            return build(builder, value)
    if isinstance(value, np.generic) and builder.tx.output.should_exit:  # it is only handed on, to the next graph
        return build(builder, value)
    is_users = not builder.tx.f_code.co_filename.startswith(LIBRARIES)
    may_be_reordered = type(value) is OrderedDict and len(value) > 1 and is_users  # which no guard would see
    if isinstance(value, MISREAD) or may_be_reordered or (isinstance(value, deque) and value.maxlen is not None):
        raise dynamo.GraphBreak(f"Dynamo does not follow the type {type(value).__name__} as Python does")
    if isinstance(value, list | dict | set | deque) and (lengths := _LENGTHS.get(id(value))) is not None:
        lengths.add(len(value))
        if len(lengths) >= MOST_LENGTHS:
            raise dynamo.GraphBreak(f"a {type(value).__name__} keeps growing, and each length would be a new graph")
    variable = build(builder, value)
    if type(value) is OrderedDict and not value:  # such as the hooks of all modules, which it would not guard
        variable.call_method(builder.tx, "__len__", [], {})
    return variable


def _call(call: Callable[..., None], tracer: Any, function: Any, *arguments: Any) -> None:
    """Dynamo ends its graph before a call that raises here. Python then makes the call, and a new graph follows."""
    callee: Any = getattr(function, "value", None)
    file = tracer.f_code.co_filename
    is_asked = any(callee is one for one in ASKING) and (file.startswith(LAYERS) or not file.startswith(LIBRARIES))
    if is_asked or getattr(function, "fn", None) is is_being_fused:
        tracer.push(function.build(tracer, not is_asked))
        return
    if any(callee is one for one in ON_DTYPES) and not arguments[1]:
        tracer.push(function.build(tracer, callee(*map(scalars.example_of, arguments[0]))))
        return
    if tracer.f_code is NAMED_TUPLES_MAKER and type(arguments[0][-1].realize()).__name__ == "MapVariable":
        raise dynamo.GraphBreak("torch 2.11 would lose the items of a named tuple that is made from a `map`")
    if isinstance(callee, LazyModuleMixin):
        raise dynamo.GraphBreak("Dynamo would draw a lazy module's weights, and then set the generator back")
    if callee is torch.cuda.is_current_stream_capturing:
        raise dynamo.GraphBreak("its result can change without Dynamo noticing")
    if isinstance(getattr(callee, "__self__", None), random.Random):
        raise dynamo.GraphBreak("Dynamo would take Python's random number for a tensor")
    if _fails_on_some_values(callee):
        raise dynamo.GraphBreak(f"`{callee.__name__}` fails on some values, and a graph has no `except`")
    if scalars.reads_the_sign_of_a_zero(callee, arguments[0]):
        raise dynamo.GraphBreak("Dynamo would take -0.0 for 0.0")
    builtin: Any = getattr(function, "fn", None)
    if not inspect.isfunction(builtin or callee):
        texts.refuse_deferred([getattr(function, "obj", None), *arguments[0]])
    if builtin is format:
        function = function.build(tracer, texts.formatted)
    if (builtin is min or builtin is max) and (choice := scalars.choice_for(builtin, *arguments)):
        function = function.build(tracer, choice)
    before = len((graph := tracer.output.graph).nodes)
    call(tracer, function, *scalars.converted_arguments(tracer, function, *arguments))
    for node in _newest(graph, before):
        if getattr(node.target, "namespace", None) == "higher_order":
            # Dynamo would follow its backward pass now and once, or drop a checkpoint's random state.
            raise dynamo.GraphBreak("a custom autograd.Function, a hook or a checkpoint runs Python of its own")
        if calls.changes_strides(node):
            raise dynamo.GraphBreak(f"after `{calls.name_of(node)}`, Dynamo gives a tensor's other names its old shape")
    cached: Any = getattr(function, "wrapper_obj", None)
    if hasattr(cached, "cache_info") and str(cached.__module__).partition(".")[0] not in PURE_CACHES:
        result = tracer.stack[-1]
        if not (result.is_python_constant() and _is_frozen(result.as_python_constant())):
            raise dynamo.GraphBreak(f"Dynamo would ignore the cache of `{cached.__name__}`")


def _fails_on_some_values(callee: Any) -> bool:
    name = getattr(callee, "__name__", "") if inspect.isbuiltin(callee) else ""
    return name.removeprefix("linalg_") in FACTORIZATIONS


def _is_frozen(value: Any) -> bool:
    return all(map(_is_frozen, value)) if isinstance(value, tuple) else not isinstance(value, list | dict | set)
