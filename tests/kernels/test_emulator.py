"""The emulator is worth something only if a broken kernel fails in it."""

import re
from dataclasses import replace

import pytest
import torch
from emulator import EmulatedLauncher, EmulatorFault
from support import SETTINGS, T, plan_of


def transposed(edit=None, change=lambda plan: plan, **params):
    x, out = torch.randn(72, 136), torch.zeros(136, 72)
    EmulatedLauncher(change(plan_of(T, [x], **params)), edit=edit).launch([x.data_ptr(), out.data_ptr()])
    return torch.equal(out, x.T)


def without(pattern):
    def edit(code):
        edited, count = re.subn(pattern, "", code)
        if not count:
            raise LookupError(pattern)  # not an AssertionError, which the tests expect of a broken kernel
        return edited

    return edit


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        (SETTINGS["FTF"], r"waitAt\(.*\);"),
        (SETTINGS["TFT"], r"__syncthreads\(\);"),
        ({"method": "runs", "use_tma_load": False}, r"waitForVectors\(\);"),
    ],
)
def test_a_missing_wait_gives_wrong_values_or_a_fault(params, pattern):
    assert transposed(**params)
    with pytest.raises(AssertionError):
        assert transposed(without(pattern), **params)


def test_a_tensor_map_with_the_wrong_swizzle_gives_wrong_values():
    def unswizzled(plan):
        return replace(plan, tensor_maps=tuple(m and replace(m, swizzle=0) for m in plan.tensor_maps))

    assert not transposed(change=unswizzled, **SETTINGS["FTF"])


@pytest.mark.parametrize(
    ("params", "edit", "fault"),
    [
        (
            SETTINGS["FTF"],
            lambda code: code.replace("kBarrierOffset, kLoadedBytes", "kBarrierOffset, kLoadedBytes + 16"),
            "deadlock",
        ),
        (SETTINGS["TTT"], without(r"fenceForBoxes\(\);"), "unfenced store"),
    ],
)
def test_protocol_faults_are_named(params, edit, fault):
    with pytest.raises(EmulatorFault, match=fault):
        transposed(edit, **params)
