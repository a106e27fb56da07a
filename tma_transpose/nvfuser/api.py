"""The public names that need nvFuser. Where it is missing they still exist, and a call says what to install."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.planning.params import TransposeParams
from tma_transpose.validators.broadcast_interference import AxisGraph

if TYPE_CHECKING:
    from tma_transpose.nvfuser.scheduled import ScheduledFusion

if why_no_nvfuser() is None:
    importlib.import_module("tma_transpose.nvfuser.native")  # so that the caller's own import of nvFuser may follow


def install() -> None:
    """Teach `execute` the option. Call it before importing nvfuser_direct, which may need the ABI patch."""
    from tma_transpose.nvfuser import flag

    flag.install()


def uninstall() -> None:
    """Restore stock `execute`."""
    from tma_transpose.nvfuser import flag

    flag.uninstall()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Turn the option on for this thread or task. It installs the option if need be."""
    from tma_transpose.nvfuser import flag

    with flag.enabled():
        yield


def schedule(fd: Any, inputs: Sequence[Any], params: TransposeParams | None = None) -> "ScheduledFusion":
    """Compile `fd` for these inputs. It never falls back: it raises Unsupported, with the reason."""
    from tma_transpose.nvfuser import scheduled

    return scheduled.schedule(fd, inputs, params)


def axis_graph(fusion: Any, inputs: Sequence[Any] = ()) -> AxisGraph:
    """`fusion` is a scheduled Fusion or FusionDefinition. `inputs` give its symbolic sizes; meta tensors will do."""
    from tma_transpose.nvfuser import axis_graph

    return axis_graph.axis_graph(fusion, inputs)
