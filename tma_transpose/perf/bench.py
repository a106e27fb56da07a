"""The benchmark: each workload on our kernel and its peers, as shares of a copy."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import pandas as pd
import torch

from tma_transpose.perf.candidates import CANDIDATES, OURS, Run
from tma_transpose.perf.checking import check_outputs
from tma_transpose.perf.tables import provenance
from tma_transpose.perf.timing import Replay, copy_replays, set_count, time_replays
from tma_transpose.perf.workloads import Workload

WORKLOAD_COLUMNS = ["group", "name", "op", "dtype", "shape", "dims"]
QUANTILES = {"least": 0, "5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "most": 1}


def prepare(workload: Workload, names: Sequence[str]) -> dict[tuple[str, int], Run]:
    """Compiles the candidates that apply, and checks their values and strides."""
    inputs = workload.inputs("cuda")
    runs = {(name, variant): run for name in names for variant, run in enumerate(CANDIDATES[name](workload, inputs))}
    for (name, _), run in runs.items():
        check_outputs(name, workload, inputs, run(*inputs))
    return runs


def measure(workload: Workload, runs: Mapping[tuple[str, int], Run]) -> list[dict[str, Any]]:
    moved = workload.operation.moved_bytes(workload.dims, workload.inputs("meta"))
    sets = [workload.inputs("cuda") for _ in range(set_count(moved))]
    seconds, copy = time_replays({key: Replay(run, sets) for key, run in runs.items()}, copy_replays(moved))
    best = {name: min(found for (other, _), found in seconds.items() if other == name) for name, _ in seconds}
    facts = provenance(torch.cuda.get_device_name()) | workload.columns | {"bytes": moved}
    return [facts | {"candidate": name, **speed_columns(moved, found, copy)} for name, found in best.items()]


def speed_columns(moved_bytes: int, seconds: float, copy_seconds: float) -> dict[str, float]:
    return {
        "microseconds": round(seconds * 1e6, 3),
        "gigabytes_per_second": round(moved_bytes / seconds / 1e9, 1),
        "share_of_copy": round(100 * copy_seconds / seconds, 2),
    }


def shares(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each workload and a column for each candidate, then each group's geometric means."""
    table = _by_candidate(results).droplevel(WORKLOAD_COLUMNS[2:])
    means = table.groupby("group", sort=False).agg(lambda c: geometric_mean(c.dropna()) if c.count() else None)
    means["name"] = "geometric mean"
    return pd.concat([table.reset_index(), means.reset_index()])


def spread(results: pd.DataFrame, of: str = OURS) -> pd.DataFrame:
    """Quantiles of one candidate's speed, in percent of a copy's and of each other's."""
    table = _by_candidate(results)
    against = {"a copy": table[of]} | {peer: 100 * table[of] / table[peer] for peer in table if peer != of}
    if {"compile", "max_autotune"} <= set(table):
        against["the better torch.compile"] = 100 * table[of] / table[["compile", "max_autotune"]].max(axis=1)
    quantiles = pd.DataFrame(against).quantile(list(QUANTILES.values())).set_axis(list(QUANTILES))
    quantiles.loc["geometric mean"] = [geometric_mean(ratios.dropna()) for ratios in against.values()]
    return quantiles.T.reset_index(names="against")


def _by_candidate(results: pd.DataFrame) -> pd.DataFrame:
    return results.pivot_table("share_of_copy", WORKLOAD_COLUMNS, "candidate", sort=False)
