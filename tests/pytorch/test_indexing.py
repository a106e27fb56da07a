"""Rows gathered by an index, inside `fuse`."""

import subprocess
import sys

import pytest
import torch
from emulator import EmulatorFault
from quantizing import assert_same, reference
from support import ROOT, T, assert_identical
from torch.nn import functional as F

import tma_transpose as tt

FUNCTIONS = {
    "transposed": lambda x, index: T(x[index]),
    "index_select": lambda x, index: x.index_select(0, index) * 2,
    "masked": lambda x, index: torch.where(index[:, None] >= 0, x[index - 1], 0),
    "a product with a mask": lambda x, index: T(x[index] * (index > 3).unsqueeze(1)),
    "a matrix of indices": lambda x, index: x[index.view(7, 10).T] + 1,
    "every other index": lambda x, index: -x[index[::2], :],
    "a slice of columns": lambda x, index: x[3:, 5:][index // 2] + 1,
    "column-major": lambda x, index: x.T[index] + 1,
    "single elements": lambda x, index: x[:, 0][index] + 1,
    "rows with two axes": lambda x, index: T(x.view(40, 6, 12)[index]),
    "padded and joined": lambda x, index: torch.cat([F.pad(x[index], (1, 2, 3, 4)).roll(5, 0), F.pad(x, (3, 0))]),
    "one row": lambda x, index: x[:1][index[:1] * 0] + 1,
    "a gather of a gather": lambda x, index: (x[index] + 1)[index] * 2,
}


def inputs(device, dtype=torch.int64, rows=70):
    return torch.randn(40, 72, device=device).bfloat16(), torch.randint(40, (rows,), device=device, dtype=dtype)


@pytest.mark.parametrize("method", [None, "runs"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_strides_are_eagers(name, method, device, launches):
    given, function = inputs(device, torch.int32 if method else torch.int64), FUNCTIONS[name]
    assert_identical(tt.fuse(function, method and tt.TransposeParams(method=method), True)(*given), function(*given))
    assert any(o.window and o.window.table and o.window.table.lookup for o in launches[-1].problem.inputs)


@pytest.mark.parametrize(("block", "layouts"), [((1, 128), "both"), ("row", "plain"), ((128, 128), "transposed")])
def test_a_gather_with_padding_joins_the_cast_at_any_length(block, layouts, device, launches):
    def routed(x, index):
        return torch.where(index[:, None] >= 0, x[index], 0)

    fused = tt.fuse(lambda *given: tt.quantize(routed(*given), block, layouts=layouts), strict=True)
    for rows in (300, 129, 131, 2):
        x, index = inputs(device, rows=rows)
        index[::3] = -1
        assert_same(fused(x, index), reference(routed(x, index), block, layouts=layouts))
    assert len(launches) == 4


def test_gradients_are_eagers(device, launches):
    def function(x, index, weight):
        return T(x[index].relu() * weight + x.index_select(0, index))

    x, index = inputs(device)
    x, weight = (torch.randint(-3, 4, x.shape[n:], device=device).float().requires_grad_() for n in (0, 1))
    found, expected = (
        torch.autograd.grad(f(x, index, weight).square().sum(), (x, weight)) for f in (tt.fuse(function), function)
    )
    assert all(map(torch.equal, found, expected)) and launches


def test_a_gather_into_its_own_tensor(device, launches):
    def function(x, index):
        return x.copy_(x[index] + 1)

    x, index = inputs(device, rows=40)
    assert_identical(tt.fuse(function, strict=True)(x.clone(), index), function(x, index))
    assert len(launches) == 1


def test_a_gather_alone_is_left_to_eager(device, launches):
    x, index = inputs(device)
    assert_identical(tt.fuse(lambda x, index: x[index])(x, index), x[index])
    assert not launches


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        *((FUNCTIONS["transposed"], wrong) for wrong in (40, -41, 2**32, -(2**63))),
        (FUNCTIONS["index_select"], -1),
        (lambda x, index: T(x[index][:9]), 40),
        (lambda x, index: tt.quantize(x[index], (1, 128)), 2**40),
    ],
)
def test_an_index_out_of_range_fails_and_reads_nothing(function, wrong, emulated):
    x, index = inputs("cpu")
    index[-1] = wrong
    with pytest.raises(EmulatorFault) as failure:
        tt.fuse(function, strict=True)(x, index)
    assert failure.value.args[0] == ["device-side assert"]


@pytest.mark.gpu
def test_on_a_gpu_that_is_eagers_error():
    code = """
import torch, tma_transpose as tt
x, index = torch.ones(40, 72, device="cuda"), torch.tensor([1, 40], device="cuda")
tt.fuse(lambda x, index: tt.quantize(x[index], (1, 128)), strict=True)(x, index)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "device-side assert triggered" in done.stderr and "tma_transpose:0" in done.stderr + done.stdout
