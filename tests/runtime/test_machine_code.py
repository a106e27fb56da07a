"""A kernel in which the assembler has lost a result of predicate logic never runs."""

import pytest
import torch
from samples import operands
from support import T, plan_of

import tma_transpose as tt
from tma_transpose.kernels import render
from tma_transpose.runtime import nvrtc
from tma_transpose.runtime.machine_code import has_lost_a_result

PARAMS = {"method": "tma", "tile_size1": 8, "tile_size2": 8}


def under_pressure(x, y, z):
    """So many values are alive that the assembler computes the logic again before each store. None can be spared."""
    results = [x > y, x.logical_and(y), x.logical_or(y), x.logical_xor(y), x, x % 7, x % -0.3, x > 0.1, x == 3, x**0]
    results += [torch.where(z.bool(), x, y), x.clamp(y, z), x.clamp(1, 20), x.clamp_min(0.1), x.clamp_max(y)]
    results += [x.nan_to_num(1.5, 2.5, -3.5), torch.div(x, y, rounding_mode="trunc"), x.exp()]
    return list(map(T, results))


@pytest.fixture
def source():
    plan = plan_of(under_pressure, operands(torch.float64), **PARAMS)
    return render(plan.kernel, plan.gpu).text


def test_it_is_compiled_again(source, monkeypatch):
    mended = nvrtc.compile_source(source, (9, 0))
    monkeypatch.setattr(nvrtc, "has_lost_a_result", lambda *_: False)
    faulty = nvrtc.compile_source(source, (9, 0))
    assert has_lost_a_result(faulty.cubin, (9, 0)) and not has_lost_a_result(mended.cubin, (9, 0))


def test_where_that_does_not_help_the_fault_is_loud(source, monkeypatch):
    monkeypatch.setattr(nvrtc, "SPARE_NO_REGISTERS", "-DUSELESS")
    with pytest.raises(tt.KernelFault, match="ptxas lost a result"):
        nvrtc.compile_source(source, (9, 0))


@pytest.mark.gpu
def test_its_logic_is_eagers(launches):
    inputs = [x.cuda() for x in operands(torch.float64)]
    found = tt.fuse(under_pressure, tt.TransposeParams(**PARAMS), strict=True)(*inputs)
    assert all(map(torch.equal, found[:4], under_pressure(*inputs))) and len(launches) == 1
