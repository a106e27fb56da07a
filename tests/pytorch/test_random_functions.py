"""`fuse` against eager, on the functions of functions.py. Every tensor that a kernel writes lies amid poison."""

import os

import pytest
import torch
from functions import Function, check_function, random_function
from support import FIRST_SEED, Guarded

import tma_transpose as tt
from tma_transpose.runtime.call import Call

GPU_FUNCTIONS = int(os.environ.get("TMA_TRANSPOSE_TEST_FUNCTIONS", "640"))
MAX_REFUSED_SHARE = 0.03
pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf", "ignore:.*deprecated")


@pytest.fixture
def guarded_results(monkeypatch):
    real = Call.__call__

    def call(self, inputs):
        results = zip(self.layouts, self.dtypes, strict=True)
        guards = [Guarded(sizes, dtype, self.device, strides) for (sizes, strides), dtype in results]
        with monkeypatch.context() as patch:
            patch.setattr(self, "new_result", lambda place: guards[place].tensor)
            results = real(self, inputs)
        for guard in guards:
            guard.assert_surroundings_untouched()
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x) for x in results]

    monkeypatch.setattr(Call, "__call__", call)


def check_functions(part, count, device, launches):
    refusals, launched = [], 0
    for seed in range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count):
        function = random_function(seed)
        print(function.source, function.layouts, seed)
        launches.clear()
        try:
            check_function(function, device)
        except tt.Unsupported as refusal:
            refusals.append(f"{seed}: {refusal}")
        launched += bool(launches)
    assert len(refusals) <= MAX_REFUSED_SHARE * count and launched >= 0.75 * count, (refusals, launched)


@pytest.mark.long
@pytest.mark.parametrize("part", range(4))
def test_in_the_emulator(part, emulated, launches, guarded_results):
    check_functions(part, 70, emulated, launches)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(16))
def test_on_the_gpu(part, launches, guarded_results):
    check_functions(part + 100, GPU_FUNCTIONS // 16, "cuda", launches)


RARE_LAYOUTS = {
    "-x.unfold(0, 2, 1)": ([3], [0]),
    "torch.stack([x, x], 2)": ([16, 6, 8], [0, 2, 1]),
    "F.pad(x, (2, 0, -1, 8)) + x[:1, :1, :, :1]": ([2, 4, 1, 2], [0, 2, 3, 1]),
    "F.pad(x, (0, 0, -1, 0))": ([2, 4, 2, 2], [0, 2, 3, 1]),
    "F.pad(x[..., ::2], (1, 1))": ([2, 4, 3, 5], [0, 2, 3, 1]),
    "torch.cat([x[:, :, ::2], x[:, :, ::2] + 1], 1)": ([1, 4, 5, 3], [0, 2, 3, 1]),
    "F.interpolate(x.unfold(-1, 4, 1), scale_factor=2.0)": ([3, 2, 12], [0, 2, 1]),
}


@pytest.mark.parametrize("text", RARE_LAYOUTS)
def test_a_rare_layout_is_eagers(text, device, launches):
    shape, order = RARE_LAYOUTS[text]
    check_function(Function(f"def function(x): return [{text}]", [(shape, torch.float32, order, 0, True)], 0), device)
    assert launches
