"""Generated inputs. Every output lies amid poison, which has to survive."""

from collections import Counter

import pytest
from cases import check_case, copies, fusions, has_its_parameters, plan_case
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.internal.conjecture import providers
from support import FIRST_SEED, forget_changing_sizes

from tma_transpose.errors import Unsupported
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.runtime.binaries import binary_of
from tma_transpose.validators import validate

KINDS = {"copies": copies, "fusions": fusions}
GPU_SEEDS, GPU_CASES_PER_SEED = 16, 70  # for each kind: 2,240 in all
LEAST_WITH_PARAMETERS = 0.1  # of the cases, which run with the parameters that they drew


@pytest.fixture(autouse=True)
def same_cases_in_every_worker(monkeypatch):
    """Hypothesis mixes in constants from whichever of our modules are loaded, which would defeat the seed."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


def for_all(strategy, count, number, check):
    options = settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    seed(FIRST_SEED + number)(options(given(strategy)(check)))()


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_planning_ends_in_a_valid_plan_or_a_reason(kind):
    outcomes = Counter()

    def check(case):
        forget_changing_sizes()
        try:
            problem = case.prepare("meta")[0].problem
        except Unsupported as refusal:
            assert "is a view" in str(refusal) or "not a transpose" in str(refusal)
            return
        for gpu in KNOWN_GPUS.values():
            validate(plan := plan_case(case, problem, gpu))
        outcomes[plan.params.method] += 1
        if outcomes.total() % 40 == 0:
            assert binary_of(plan.kernel, plan.gpu).cubin.startswith(b"\x7fELF")

    for_all(KINDS[kind](2**33), 900, 0, check)
    assert outcomes["tma"] > 10 and outcomes["registers"] > 10
    assert min(outcomes.values()) >= 5 and len(outcomes) == 3


def check_cases(strategy, count, number, device):
    """Counts them by kernel. Refused parameters give way to the heuristic's, so enough must have been kept."""
    methods, kept = Counter(), Counter()

    def check(case):
        plan = check_case(case, device)
        methods[plan.params.method if plan else "declined"] += 1
        if plan and case.params:
            kept[has_its_parameters(case, plan)] += 1

    for_all(strategy, count, number, check)
    assert methods["declined"] <= methods.total() // 2 and methods.total() >= count
    assert kept[True] >= count * LEAST_WITH_PARAMETERS, kept
    return methods


@pytest.mark.long
@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_values_in_the_emulator(kind, number, emulated):
    check_cases(KINDS[kind](60_000), 30, number, emulated)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(GPU_SEEDS))
@pytest.mark.parametrize("kind", KINDS)
def test_values_on_the_gpu(kind, number, record_property):
    record_property("generated", dict(check_cases(KINDS[kind](2_000_000), GPU_CASES_PER_SEED, number, "cuda")))
