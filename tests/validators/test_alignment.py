"""The validators of tensor maps and of the shared-memory arena."""

import ctypes
import random
from dataclasses import replace

import pytest
import torch
from support import T, meta, plan_of, summed

import tma_transpose as tt
from tma_transpose.errors import CudaError
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.planning.gpu import H100, KNOWN_GPUS
from tma_transpose.planning.plan import Buffer
from tma_transpose.planning.tensor_map import TensorMap, driver_violations
from tma_transpose.runtime import binaries, driver
from tma_transpose.validators import (
    check_shared_memory,
    check_tensor_map,
    check_tma_alignment,
    tma_aligned_size,
    validate,
)

GOOD = TensorMap("input 3", 2, (1024, 512), (1, 1024), (64, 32), swizzle=128)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 6}, "address is 6 bytes past a multiple of 16"),
        ({"sizes": (8,) * 6}, "6 axes, and a tensor map takes 1 to 5"),
        ({"itemsize": 16}, "take 16 bytes, and a tensor map takes 1, 2, 4 or 8"),
        ({"sizes": (1024, 0)}, "size 0, outside 1 to 2\\^32"),
        ({"sizes": (1024, 2**31)}, "size 2147483648, and coordinates must stay below 2\\^31"),
        ({"strides": (2, 2048)}, "innermost stride is 2 elements, not 1"),
        ({"strides": (1, 1028)}, "pitch of 2056 bytes is not a multiple of 16"),
        ({"strides": (1, 2**39)}, "pitch of 1099511627776 bytes is not below 2\\^40"),
        ({"strides": (1, 512)}, "strides \\(1, 512\\) do not each span"),
        ({"box": (64, 512)}, "spans 512 elements of one axis, outside 1 to 256"),
        ({"box": (6, 32), "swizzle": 0}, "12 bytes wide, not a multiple of 16"),
        ({"swizzle": 64}, "128 bytes wide, more than the swizzle's 64"),
        ({"box": (32, 32)}, "64 bytes wide, but its shared rows follow the swizzle's 128"),
        ({"swizzle": 48}, "swizzle spans 48 bytes"),
        ({"element_strides": (1, 9)}, "element stride of 9, outside 1 to 8"),
        ({"element_strides": (2, 1)}, "innermost element stride is 2, not 1"),
        ({"sizes": (1021, 512), "is_store": True}, "2042 bytes, and a TMA store spills to the next multiple of 16"),
    ],
)
def test_a_message_gives_the_operand_the_value_and_the_limit(change, message):
    check_tensor_map(GOOD)
    with pytest.raises(tt.ValidationError, match=f"input 3: .*{message}"):
        check_tensor_map(replace(GOOD, **change))


def test_a_map_needs_a_gpu_with_tma():
    with pytest.raises(tt.ValidationError, match=r"8\.0, and TMA needs 9\.0"):
        check_tensor_map(GOOD, replace(H100, capability=(8, 0)))


def test_tma_aligned_size():
    assert [tma_aligned_size(*pair) for pair in ((4097, 4), (8, 2), (1, 1), (0, 8), (3, 16))] == [4100, 8, 16, 0, 3]
    with pytest.raises(ValueError, match="n=-1"):
        tma_aligned_size(-1, 4)


def test_check_tma_alignment():
    x = torch.empty(64, 128)
    for good in (x, x.T, x[:, :61], x[None, :, 4:]):
        check_tma_alignment(good)
    for bad, options, message in (
        (x[:, 1:], {}, "4 bytes past"),
        (x[:, :61].contiguous(), {}, "pitch of 244 bytes"),
        (x[:, :61], {"store": True}, "spills"),
        (x[:, :64], {"gpu": KNOWN_GPUS["gb200"]}, "compute capability 10"),
    ):
        with pytest.raises(tt.ValidationError, match=message):
            check_tma_alignment(bad, **options)


@pytest.mark.gpu
def test_the_driver_refuses_the_same_maps():
    generator, verdicts = random.Random(0), []
    base, place = torch.empty(64, device="cuda"), torch.empty(128, dtype=torch.uint8)

    def mostly(usual, odd):
        return generator.choice(odd if generator.random() < 0.06 else usual)

    for _ in range(20_000):
        rank = mostly([1, 2, 3, 4, 5], [6])
        candidate = TensorMap(
            "map",
            generator.choice([1, 2, 4, 8]),
            tuple(mostly([1, 7, 64, 1000, 2**32], [0, 2**32 + 1]) for _ in range(rank)),
            (1, *(mostly([0, 16, 4096, 2**36], [1, 2, 4, 24, 2**37, 2**40]) for _ in range(rank - 1))),
            (mostly([4, 8, 16, 32], [0, 3, 256, 272]), *(mostly([1, 2, 3], [0, 257]) for _ in range(rank - 1))),
            generator.choice([0, 32, 64, 128]),
            base.data_ptr() + mostly([0, 16, 48], [1, 4, 8]),
            element_strides=tuple(mostly([1, 1, 1, 2, 8], [0, 9]) for _ in range(rank)),
        )
        try:
            driver.MapEncoder(ctypes.c_void_p(place.data_ptr()), ctypes.c_void_p(candidate.address), candidate)()
            verdicts.append(True)
        except CudaError:
            verdicts.append(False)
        assert verdicts[-1] == (not any(driver_violations(candidate))), candidate
    assert 2000 < sum(verdicts) < 18_000


def test_a_plan_is_rejected_for_a_map_of_its_own_or_of_an_earlier_pass():
    sound = plan_of(T, [meta(1024, 1024)])
    load, *others = sound.tensor_maps
    faulty = replace(sound, tensor_maps=(replace(load, address=4), *others))
    for plan in (faulty, replace(sound, earlier=(faulty,))):
        with pytest.raises(tt.ValidationError, match="4 bytes past a multiple of 16"):
            validate(plan)


def test_a_run_that_lands_at_another_offset_is_rejected():
    x = meta(1001, 1003, dtype=torch.float16)
    plan = plan_of(T, [x], method="runs")
    (load,) = plan.kernel.loads
    shifted = replace(plan.kernel, loads=(replace(load, shared_strides=tuple(s + 2 for s in load.shared_strides)),))
    with pytest.raises(tt.ValidationError, match="equal modulo 16"):
        validate(replace(plan, kernel=shifted))


@pytest.mark.parametrize(
    ("use", "swizzle", "alignment"),
    [("barrier", 0, 8), ("run", 0, 16), ("tile", 0, 128), ("tile", 32, 256), ("tile", 64, 512), ("tile", 128, 1024)],
)
def test_each_buffer_has_the_alignment_of_its_use(use, swizzle, alignment):
    check_shared_memory([Buffer("a", use, alignment, 1024, swizzle)])
    with pytest.raises(tt.ValidationError, match=f"offset {alignment // 2}, and needs a multiple of {alignment}"):
        check_shared_memory([Buffer("a", use, alignment // 2, 1024, swizzle)])


def test_buffers_neither_overlap_nor_overflow():
    with pytest.raises(tt.ValidationError, match="a ends at 256, inside b"):
        check_shared_memory([Buffer("a", "tile", 0, 256), Buffer("b", "tile", 128, 128)])
    with pytest.raises(tt.ValidationError, match="233472 bytes of shared memory, and a block of the H100 has 232448"):
        check_shared_memory([Buffer("a", "tile", 0, 228 * 1024)])


def test_a_kernel_with_static_shared_memory_is_rejected(monkeypatch, tmp_path):
    plan = plan_of(*summed(1, 2))
    source = OWN_RENDERER.render(plan.kernel, plan.gpu)
    static = source.kernel.replace("alignas(1024)", "__shared__ volatile int flag; flag = 1;\n  alignas(1024)")
    monkeypatch.setenv("TMA_TRANSPOSE_CACHE", str(tmp_path))
    renderer = replace(OWN_RENDERER, render=lambda *_: replace(source, kernel=static))
    with pytest.raises(tt.KernelFault, match="static shared memory"):
        binaries.binary_of(plan.kernel, plan.gpu, renderer)
