"""The `tma_transpose` option of FusionDefinition.execute."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tma_transpose.errors import FaultWarning, KernelFault, Unsupported
from tma_transpose.nvfuser.environment import OPTION, adopt_option
from tma_transpose.nvfuser.native import ir, nv
from tma_transpose.nvfuser.options import compiler_options
from tma_transpose.nvfuser.scheduled import ScheduledFusion
from tma_transpose.nvfuser.stock import bypassed, execute_stock, output_shardings
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.dispatcher_private import Hollow

logger = logging.getLogger("tma_transpose")
_is_enabled: ContextVar[bool] = ContextVar("tma_transpose", default=False)
_scheduled: WeakKeyDictionary[Any, ScheduledFusion | str] = WeakKeyDictionary()  # or why it never can be
_stock_execute: Callable[..., list[torch.Tensor]] = nv.FusionDefinition.execute
_is_always_on = False


def install() -> None:
    global _is_always_on, _stock_execute
    _is_always_on = adopt_option()
    nv.FusionExecutorCache.get_output_shardings = output_shardings  # for good: bypassed caches outlive `uninstall`
    if nv.FusionDefinition.execute is not _execute:
        _stock_execute, nv.FusionDefinition.execute = nv.FusionDefinition.execute, _execute


def uninstall() -> None:
    if nv.FusionDefinition.execute is _execute:
        nv.FusionDefinition.execute = _stock_execute
    _scheduled.clear()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    install()
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


@functools.wraps(_stock_execute)
def _execute(
    fd: Any,
    inputs: Any,
    *,
    device: Any = None,
    save_repro_inputs: bool = False,
    _enable_options: Sequence[str] = (),
    _disable_options: Sequence[str] = (),
) -> list[torch.Tensor]:
    enable = [option for option in _enable_options if option != OPTION]
    is_on = len(enable) < len(_enable_options) or _is_always_on or _is_enabled.get()
    if is_on:
        inputs = list(inputs)
        try:
            call, arguments = _prepare(fd, inputs, device, tuple(enable), tuple(_disable_options))
        except Unsupported as refusal:
            logger.info("stock nvFuser runs this fusion: %s", refusal)
        except KernelFault as fault:
            warnings.warn(f"stock nvFuser runs this fusion: {fault}", FaultWarning, stacklevel=2)
        else:
            if save_repro_inputs:
                fd.fake_inputs = [Hollow.like(x, x.device) if isinstance(x, torch.Tensor) else x for x in inputs]
            return call(arguments)
    keywords = {"device": device, "save_repro_inputs": save_repro_inputs, "_disable_options": list(_disable_options)}
    stock = functools.partial(_stock_execute, _enable_options=enable, **keywords)
    return execute_stock(fd, inputs, stock) if is_on else stock(fd, inputs)


def _prepare(
    fd: Any, inputs: list[Any], device: Any, enabled: tuple[str, ...], disabled: tuple[str, ...]
) -> tuple[Call, list[Any]]:
    scheduled = _scheduled.get(fd) or _first_sight(fd)  # before any refusal, since `execute_stock` needs its `fec`
    options = compiler_options(enabled, disabled)
    if ir.is_profiling():
        raise Unsupported("nvFuser's profiler is on, and sees only its own kernels")
    if isinstance(scheduled, str):
        raise Unsupported(scheduled)
    call, arguments = scheduled.prepare(inputs, options)
    if device is not None and fd._get_device_index(device) not in (None, call.device.index):
        raise Unsupported(f"device={device!r} is not where its tensors are")
    return call, arguments


def _first_sight(fd: Any) -> ScheduledFusion | str:
    if not hasattr(fd, "fec"):
        if hasattr(fd, "ke") or not fd.validate_definition()[0]:
            return "it is empty, or was run by manual_execute"
        # As a first `execute` does. Callers such as Thunder look for `fec`, and the definition is fixed from here on.
        fd.fec = nv.FusionExecutorCache(fd._fusion)
        del fd._fusion
    try:
        _scheduled[fd] = ScheduledFusion(fd, declines=True)
        bypassed.add(fd.fec)
    except Unsupported as refusal:
        _scheduled[fd] = str(refusal)
    return _scheduled[fd]
