"""Fusions as a user of nvFuser writes them. Importing this module loads nvFuser."""

from functools import reduce

import torch
from support import meta

from tma_transpose.nvfuser.native import NVFUSER_DTYPES, nv
from tma_transpose.runtime.signature import dtype_name

ops = nv.ops


def nv_dtype(dtype):
    return NVFUSER_DTYPES[dtype_name(dtype)]


def define(body, *inputs):
    """A fusion with symbolic sizes and any strides. `body` returns outputs, or (output, input to overwrite) pairs."""
    with nv.FusionDefinition() as fd:
        values = [
            fd.define_tensor([1 if size == 1 else -1 for size in x.shape], False, nv_dtype(x.dtype))
            if isinstance(x, torch.Tensor)
            else fd.define_scalar(
                None, {float: nv.DataType.Double, int: nv.DataType.Int, bool: nv.DataType.Bool}[type(x)]
            )
            for x in inputs
        ]
        results = body(*values)
        for result in results if isinstance(results, list) else [results]:
            fd.add_output(*result if isinstance(result, tuple) else [result])
    return fd


def dense(x):
    return ops.stride_order(x, list(range(x.ndim))[::-1])


def P(x, dims=None):
    """A contiguous permutation; of the last two axes by default."""
    return dense(ops.permute(x, list(dims or [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])))


def summed(n_inputs, n_outputs, shape=(1024, 1024), dtype=torch.float32):
    """A definition and its meta inputs."""

    def body(*tensors):
        total = reduce(ops.add, tensors)
        return [P(ops.cast(ops.add(total, place) if place else total, nv_dtype(dtype))) for place in range(n_outputs)]

    inputs = [meta(*shape, dtype=dtype) for _ in range(n_inputs)]
    return define(body, *inputs), inputs
