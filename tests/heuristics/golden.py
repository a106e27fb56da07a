"""The heuristic's choices on the shipped and some random workloads. Run it to write the table anew."""

from functools import cache
from pathlib import Path

from torch._dynamo.pgo import reset_code_state

from tma_transpose.heuristics import choose_params
from tma_transpose.perf.workloads import parse_workload, random_workloads, read_workloads
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.targets import analyze_target

TABLE = Path(__file__).with_name("golden_plans.txt")
# Its instructions set the pace, and decide its tile where the memory is faster than an H100's.
DEAR = parse_workload("96 768 577", "0 2 1", "float32", "gelu_position", group="ragged")


@cache
def problem_of(workload):
    reset_code_state()  # or Dynamo would trace each with symbols
    return analyze_target(workload.operation.ours(workload.dims), workload.inputs("meta"))[0].problem


@cache
def problems():
    shipped = [*read_workloads(), DEAR]
    drawn = [*random_workloads(80, seed=1), *random_workloads(130, seed=1, fused=True)]
    cases = [(w, gpu) for w in shipped for gpu in (KNOWN_GPUS if w.group in ("aligned", "ragged") else ["h100"])]
    return {f"{gpu} {w.name}": (problem_of(w), KNOWN_GPUS[gpu]) for w, gpu in [*cases, *((w, "h100") for w in drawn)]}


def choice(case):
    """What is off, or `normal`, is left out."""
    given = sorted(choose_params(*problems()[case]).given().items())
    return " ".join(
        name if value is True else f"{name}={value}" for name, value in given if value not in (False, "normal")
    )


def read_table():
    return dict(line.split(": ") for line in TABLE.read_text().splitlines())


if __name__ == "__main__":
    TABLE.write_text("".join(f"{case}: {choice(case)}\n" for case in problems()))
