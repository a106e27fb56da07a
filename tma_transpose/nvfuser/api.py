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
    """Lets `execute` take the option "tma_transpose". Call it before importing nvfuser_direct.

    >>> tt.install()
    >>> from nvfuser_direct import DataType, FusionDefinition
    >>> with FusionDefinition() as fd:
    ...     t = fd.define_tensor([-1, -1], True, DataType.Float)
    ...     fd.add_output(fd.ops.stride_order(fd.ops.permute(fd.ops.neg(t), [1, 0]), [1, 0]))
    >>> x = torch.randn(64, 128, device="cuda")
    >>> (y,) = fd.execute([x], _enable_options=["tma_transpose"])
    >>> y.shape, y.is_contiguous()
    (torch.Size([128, 64]), True)
    """
    from tma_transpose.nvfuser import flag

    flag.install()


def uninstall() -> None:
    """Restores nvFuser's own `execute`.

    >>> tt.install()
    >>> tt.uninstall()
    """
    from tma_transpose.nvfuser import flag

    flag.uninstall()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Turn the option on for this thread or task. It installs the option if need be.

    >>> tt.install()
    >>> from nvfuser_direct import DataType, FusionDefinition
    >>> with FusionDefinition() as fd:
    ...     t = fd.define_tensor([-1, -1], True, DataType.Float)
    ...     fd.add_output(fd.ops.stride_order(fd.ops.permute(fd.ops.neg(t), [1, 0]), [1, 0]))
    >>> x = torch.randn(64, 128, device="cuda")
    >>> with tt.enabled():
    ...     (y,) = fd.execute([x])
    >>> torch.equal(y, -x.T)
    True
    """
    from tma_transpose.nvfuser import flag

    with flag.enabled():
        yield


def schedule(fd: Any, inputs: Sequence[Any], params: TransposeParams | None = None) -> "ScheduledFusion":
    """Compile `fd` for these inputs. It never falls back: it raises Unsupported, with the reason.

    >>> tt.install()
    >>> from nvfuser_direct import DataType, FusionDefinition
    >>> with FusionDefinition() as fd:
    ...     t = fd.define_tensor([-1, -1], True, DataType.Float)
    ...     fd.add_output(fd.ops.stride_order(fd.ops.permute(fd.ops.neg(t), [1, 0]), [1, 0]))
    >>> x = torch.randn(64, 128, device="cuda")
    >>> kernel = tt.schedule(fd, [x], tt.TransposeParams(is_output_smem_transpose=True))
    >>> kernel.plan.params.use_tma_store, torch.equal(*kernel(x), -x.T)
    (True, True)
    """
    from tma_transpose.nvfuser import scheduled

    return scheduled.schedule(fd, inputs, params)


def axis_graph(fusion: Any, inputs: Sequence[Any] = ()) -> AxisGraph:
    """A schedule's axes, for `validators.check_broadcast_interference`.

    `fusion` is a scheduled Fusion or FusionDefinition. `inputs` give its symbolic sizes; meta tensors will do.

    >>> tt.install()
    >>> from nvfuser_direct import DataType, FusionDefinition, LoadStoreOpType, MemoryType, ParallelType
    >>> with FusionDefinition() as fd:
    ...     t = fd.define_tensor([64, 32], True, DataType.Float)
    ...     fd.add_output(fd.ops.neg(t))
    ...     tile = t.cache_after(LoadStoreOpType.tma)
    ...     tile.set_memory_type(MemoryType.shared)
    ...     tile.axis(1).parallelize(ParallelType.tma)
    >>> graph = tt.axis_graph(fd)
    >>> len(graph.copies), tt.validators.check_broadcast_interference(graph)
    (1, None)
    """
    from tma_transpose.nvfuser import axis_graph

    return axis_graph.axis_graph(fusion, inputs)
