"""The parameter sweep: every point of a grid, on every workload, into a table that a later run resumes."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd
from rich.progress import Progress

from tma_transpose.errors import Unsupported
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.perf.bench import speed_columns
from tma_transpose.perf.checking import check_outputs
from tma_transpose.perf.tables import NO_NVFUSER, provenance, read_results, write_results
from tma_transpose.perf.trials import Trials, compile_plans
from tma_transpose.perf.workloads import Workload
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import CHOICES, TransposeParams
from tma_transpose.planning.plan import Plan, arena_bytes
from tma_transpose.targets import analyze_target, flag_renderer
from tma_transpose.validators import bank_conflict_ways

Point = Mapping[str, Any]  # the parameters that are set. The empty point is the heuristic's.
PARAMETERS = [field.name for field in fields(TransposeParams)]
IDENTITY = ["op", "dtype", "shape", "dims"]
STATIC = ["threads", "shared_memory_bytes", "bank_conflict_ways", "registers", "local_bytes"]
TIMED = ["microseconds", "gigabytes_per_second", "share_of_copy"]
BATCH = 24  # points that are timed in turns with one copy, and saved together


def parse_grid(settings: Sequence[str]) -> list[Point]:
    """The product of settings such as "tile_size1=32,64", after the heuristic's own point."""
    axes: dict[str, list[Any]] = {}
    for setting in settings:
        name, _, listed = (part.strip() for part in setting.partition("="))
        if name not in PARAMETERS or not listed:
            raise ValueError(f"{setting!r} must be NAME=VALUE,VALUE with a name among {', '.join(PARAMETERS)}")
        axes.setdefault(name, []).extend(_parse_value(name, text.strip()) for text in listed.split(","))
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [{}, *filter(None, points)]


def _parse_value(name: str, text: str) -> Any:
    if name not in CHOICES and text.isdecimal():
        return int(text)
    choices = {str(choice).lower(): choice for choice in CHOICES.get(name, ())}
    if text.lower() not in choices:
        raise ValueError(f"{name}={text}: give {' or '.join(choices) or 'a whole number'}")
    return choices[text.lower()]


def run_sweep(
    cases: Sequence[tuple[Workload, Sequence[Point]]],
    path: Path,
    gpu: Gpu,
    timed: bool,
    consumer: bool = False,
    flag: bool = False,
) -> pd.DataFrame:
    """Rows that `path` has already are kept, and not measured again.

    With `flag` the kernels are the flag's, not those of the PyTorch calls. A file of the flag's goes on with them.
    """
    flag = flag or (path.exists() and NO_NVFUSER not in set(read_results(path)["nvfuser"]))
    renderer = flag_renderer() if flag else OWN_RENDERER
    facts = provenance(gpu.name, flag) | {"timing": "none" if not timed else "with consumer" if consumer else "alone"}
    rows = _earlier_rows(path, facts)
    done = {tuple(row[column] for column in (*IDENTITY, "point")) for row in rows}
    with Progress(transient=True) as progress:
        task = progress.add_task("", total=sum(len(points) for _, points in cases))
        for workload, points in cases:
            identity = tuple(workload.columns[column] for column in IDENTITY)
            pending = {label: p for p in points if (*identity, label := json.dumps(p, sort_keys=True)) not in done}
            done |= {(*identity, label) for label in pending}
            progress.update(task, description=workload.name, advance=len(points) - len(pending))
            for batch in _sweep_workload(workload, pending, gpu, timed, consumer, renderer) if pending else ():
                rows += [facts | workload.columns | row for row in batch]
                write_results(pd.DataFrame(rows), path)
                progress.advance(task, len(batch))
    return read_results(path)


def _earlier_rows(path: Path, facts: dict[str, Any]) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    table = read_results(path)
    if "point" not in table:
        raise ValueError(f"{path} holds a benchmark, not a sweep. Choose another file.")
    for column, value in facts.items():
        if column != "tma_transpose" and set(table[column]) != {value}:  # an upgrade strands no file
            raise ValueError(
                f"{path} was swept with {column} {table[column].iloc[0]!r}, and this run has {value!r}. "
                "Their rows cannot be compared, so choose another file."
            )
    return list(table.to_dict("records"))


def _sweep_workload(
    workload: Workload, points: dict[str, Point], gpu: Gpu, timed: bool, consumer: bool, renderer: Renderer
) -> Iterator[list[dict[str, Any]]]:
    inputs, operation = workload.inputs("cuda" if timed else "meta"), workload.operation
    try:
        analysis, arguments = analyze_target(operation.ours(workload.dims), inputs)
    except Unsupported as refusal:
        yield [_blank_row(label, point, 0) | {"reason": str(refusal)} for label, point in points.items()]
        return
    moved = operation.moved_bytes(workload.dims, workload.inputs("meta"))
    if trials := Trials(analysis, arguments, consumer, renderer, moved) if timed else None:
        # What a quantizing kernel stores has padding and scratch, which only the call itself leaves out.
        outputs = operation.in_ours(*inputs) if operation.in_ours else trials.expected
        check_outputs("the heuristic", workload, inputs, outputs)
    labels = list(points)
    for start in range(0, len(labels), BATCH):
        rows = {label: _blank_row(label, points[label], moved) for label in labels[start : start + BATCH]}
        plans: dict[str, Plan] = {}
        for label, row in rows.items():
            try:
                plans[label] = make_plan(analysis.problem, gpu, TransposeParams(**points[label]))
            except Unsupported as refusal:
                row["reason"] = str(refusal)
        for (label, plan), binary in zip(plans.items(), compile_plans(plans.values(), renderer), strict=True):
            static = plan.kernel.threads, arena_bytes(plan.kernel.buffers), bank_conflict_ways(plan)
            rows[label] |= dict(zip(STATIC, (*static, binary.registers, binary.local_bytes), strict=True))
            rows[label] |= asdict(plan.params)
        if trials and plans:
            seconds, copy = trials.measure(list(plans.values()))
            for label, found in zip(plans, seconds, strict=True):
                rows[label] |= speed_columns(moved, found, copy)
        yield list(rows.values())


def _blank_row(label: str, point: Point, moved_bytes: int) -> dict[str, Any]:
    return {"bytes": moved_bytes, "point": label, **dict.fromkeys((*PARAMETERS, "reason", *STATIC, *TIMED)), **point}


def best_points(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for _, found in table.dropna(subset="share_of_copy").groupby(IDENTITY, sort=False):
        best, own = found.loc[found["share_of_copy"].idxmax()], found.loc[found["point"] == "{}", "share_of_copy"]
        rows.append((best["name"], own.mean(), best["share_of_copy"], TransposeParams(**json.loads(best["point"]))))
    return pd.DataFrame(rows, columns=["name", "heuristic", "best", "best point"])
