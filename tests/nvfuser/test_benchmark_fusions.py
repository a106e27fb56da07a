"""The fusions that the benchmark gives the flag."""

import pytest

import tma_transpose as tt
from tma_transpose.perf.checking import check_outputs
from tma_transpose.perf.fusions import FUSIONS
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import parse_workload, segmented_workloads


@pytest.mark.parametrize("op", FUSIONS)
def test_each_fusion_of_the_benchmark_does_its_workloads_job(op, device, flag, launches):
    workload = parse_workload("72 96", "", "bfloat16", op)
    inputs = workload.inputs(device)
    check_outputs("flag", workload, inputs, flag(OPERATIONS[op].definition(workload.dims, inputs), *inputs))
    assert len(launches) == 1


@pytest.mark.long
def test_the_flag_takes_each_segmented_workload_that_moves_the_innermost_axis():
    workloads = list(segmented_workloads())
    assert len({workload.name for workload in workloads}) == 78
    for workload in workloads:
        inputs = workload.inputs("meta")
        reason = tt.explain(workload.operation.definition(workload.dims, inputs), inputs).reason
        assert "not a transpose" in reason if workload.dims == (1, 0, 2) else reason is None
