"""Keeps Dynamo from what it does otherwise than eager PyTorch, for as long as it follows a function of ours."""

import contextlib
import inspect
import logging
import random
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from tma_transpose.pytorch.fusing.capture.graphs import LIBRARIES
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.portable import is_being_fused
from tma_transpose.runtime import dynamo_private as dynamo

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
LOGS = "torch._dynamo", "torch._subclasses.fake_tensor", "torch._logging"
# Libraries take other ways when they hear a yes: transformers then gives attention a mask, and so a slower kernel.
ASKING = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting
# It writes an array while it follows the function, draws from a generator's old state, and only notes a stream.
MISREAD = np.ndarray, random.Random, torch.Stream, torch.Event
PURE_CACHES = "torch", "einops"
FACTORIZATIONS = "cholesky", "inv", "inverse", "solve", "eig", "eigh", "eigvalsh", "svd", "lu_factor", "lstsq"


@contextlib.contextmanager
def following_like_eager() -> Iterator[None]:
    """Dynamo's lock keeps the user's own `torch.compile` from seeing any of this."""
    with (
        dynamo.configured(SETTINGS),
        dynamo.calls_through(_call),
        dynamo.values_through(_value),
        dynamo.objects_through(_object),
        dynamo.guarded_class_attributes(),
        dynamo.plain_floats(),
        dynamo.with_every_ending(),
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


def _value(push: Callable[..., None], tracer: Any, value: Any) -> None:
    """Dynamo would take `x.T` of an input again after its graph, in whatever grad mode holds there."""
    node = getattr(getattr(value, "__dict__", {}).get("proxy"), "node", None)
    if node is not None and node.target is getattr and calls.is_recordable(node):
        value.source = None
    push(tracer, value)


def _object(build: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Python runs the steps that use an object of which Dynamo's model is wrong."""
    if isinstance(value, MISREAD) or (isinstance(value, deque) and value.maxlen is not None):
        raise dynamo.GraphBreak(f"Dynamo does not follow a {type(value).__name__} as Python does")
    variable = build(builder, value)
    if type(value) is OrderedDict and not value:  # such as the hooks of all modules, which it would not guard
        variable.call_method(builder.tx, "__len__", [], {})
    return variable


def _call(call: Callable[..., None], tracer: Any, function: Any, *arguments: Any) -> None:
    """Dynamo ends its graph before a call that raises here. Python then makes the call, and a new graph follows."""
    callee: Any = getattr(function, "value", None)
    is_asked = any(callee is one for one in ASKING) and not tracer.f_code.co_filename.startswith(LIBRARIES)
    if is_asked or getattr(function, "fn", None) is is_being_fused:
        tracer.push(function.build(tracer, not is_asked))
        return
    if callee is torch.can_cast and not arguments[1]:  # Dynamo would take its answer for a tensor
        tracer.push(function.build(tracer, callee(*(one.as_python_constant() for one in arguments[0]))))
        return
    if callee is torch.cuda.is_current_stream_capturing:
        raise dynamo.GraphBreak("its answer changes with no sign that Dynamo would see")
    if isinstance(getattr(callee, "__self__", None), random.Random):
        raise dynamo.GraphBreak("Dynamo would take Python's random number for a tensor")
    if _fails_on_some_values(callee):
        raise dynamo.GraphBreak(f"`{callee.__name__}` fails on some values, and a graph has no `except`")
    before = len((graph := tracer.output.graph).nodes)
    call(tracer, function, *arguments)
    for node in islice(reversed(graph.nodes), max(len(graph.nodes) - before, 0)):
        if getattr(node.target, "namespace", None) == "higher_order":
            # Dynamo would follow its backward pass now and once, or drop a checkpoint's random state.
            raise dynamo.GraphBreak("a custom autograd.Function, a hook or a checkpoint runs Python of its own")
        if calls.changes_strides(node):
            raise dynamo.GraphBreak(f"after `{calls.name_of(node)}`, Dynamo gives a tensor's other names its old shape")
    cached: Any = getattr(function, "wrapper_obj", None)
    if hasattr(cached, "cache_info"):
        is_constant = tracer.stack[-1].is_python_constant() and _is_frozen(tracer.stack[-1].as_python_constant())
        if not is_constant and str(cached.__module__).partition(".")[0] not in PURE_CACHES:
            raise dynamo.GraphBreak(f"Dynamo would pass the cache of `{cached.__name__}` by")


def _fails_on_some_values(callee: Any) -> bool:
    name = getattr(callee, "__name__", "") if inspect.isbuiltin(callee) else ""
    return name.removeprefix("linalg_") in FACTORIZATIONS


def _is_frozen(value: Any) -> bool:
    return all(map(_is_frozen, value)) if isinstance(value, tuple) else not isinstance(value, list | dict | set)
