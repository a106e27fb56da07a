"""`fuse` against eager, on the programs of programs.py."""

import os

import pytest
from programs import CALLS, check_program, random_program
from support import FIRST_SEED

GPU_PROGRAMS = int(os.environ.get("TMA_TRANSPOSE_TEST_PROGRAMS", "96"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "error:.*runs eagerly")


def check_programs(part, count, device, launches):
    calls = launched = 0
    for seed in range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count):
        program = random_program(seed)
        print(program.source, seed)
        launches.clear()
        calls += check_program(program, device)
        launched += bool(launches)
    assert calls >= CALLS * count / 4 and launched >= count / 3, (calls, launched)


@pytest.mark.long
@pytest.mark.parametrize("part", range(2))
def test_in_the_emulator(part, emulated, launches):
    check_programs(part, 15, emulated, launches)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(8))
def test_on_the_gpu(part, launches):
    check_programs(part + 10_000, GPU_PROGRAMS // 8, "cuda", launches)
