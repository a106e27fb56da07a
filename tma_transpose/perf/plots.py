"""Pictures of stored results."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tma_transpose.perf.sweep import IDENTITY

MAX_HEAT_MAPS = 36


def plot_sweep(table: pd.DataFrame, results: Path) -> list[Path]:
    """Writes beside `results`. Without timings, the heat maps show bank conflicts."""
    legal = table[table["reason"].isna()]
    is_timed = bool(legal["share_of_copy"].count())
    figures = {"heat": _heat_maps(legal, is_timed), "bandwidth": _bandwidth(legal) if is_timed else None}
    paths = {results.with_name(f"{results.stem}_{name}.png"): figure for name, figure in figures.items() if figure}
    for path, figure in paths.items():
        figure.savefig(path, dpi=110)
    return list(paths)


def plot_bench(table: pd.DataFrame, path: Path) -> None:
    shares = table.pivot_table("share_of_copy", "name", "candidate", sort=False)
    figure = Figure((8, 1.5 + 0.25 * len(shares)), layout="constrained")
    axes = figure.subplots()
    for place, (candidate, column) in enumerate(shares.items()):
        axes.scatter(column, shares.index, label=candidate, marker="oDs^vP*X"[place % 8], s=24, zorder=20 - place)
    axes.set_yticks(range(len(shares)), shares.index, parse_math=False)
    axes.axvline(100, color="grey", linewidth=0.8)
    axes.set(xlabel=f"% of copy speed, {table['gpu'].iloc[0]}", xlim=(0, None), ylim=(len(shares) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def _heat_maps(table: pd.DataFrame, is_timed: bool) -> Figure | None:
    """Over the two parameters with most values. A cell has the best of its points."""
    points = pd.DataFrame([json.loads(point) for point in table["point"]], index=table.index, dtype=object)
    if points.empty:
        return None
    across, down = [*points.nunique().sort_values(ascending=False, kind="stable").index, "dtype"][:2]
    measure, best = ("share_of_copy", "max") if is_timed else ("bank_conflict_ways", "min")
    cases = list(table[points[across].notna()].groupby(IDENTITY, sort=False))[:MAX_HEAT_MAPS]
    columns = min(len(cases), 3)
    figure = Figure((4.5 * columns, 3.5 * (rows := -(-len(cases) // columns))), layout="constrained")
    figure.suptitle(f"{measure}, {table['gpu'].iloc[0]}")
    for place, (_, case) in enumerate(cases, 1):
        cells = case.pivot_table(measure, down, across, best)
        axes = figure.add_subplot(rows, columns, place, xlabel=across, ylabel=down)
        axes.set_title(case["name"].iloc[0], parse_math=False)
        axes.imshow(cells, cmap="YlGn" if is_timed else "YlGn_r", aspect="auto", alpha=0.6)
        for ticks, labels in ((axes.set_xticks, cells.columns), (axes.set_yticks, cells.index)):
            ticks(range(len(labels)), [str(label).removesuffix(".0") for label in labels])
        for (y, x), value in np.ndenumerate(cells):
            axes.text(x, y, "" if np.isnan(value) else f"{value:.0f}", ha="center", va="center")
    return figure


def _bandwidth(table: pd.DataFrame) -> Figure:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    table = table.assign(copy=table["gigabytes_per_second"] / table["share_of_copy"] * 100)
    for label, values in (
        ("copy", table.groupby("bytes")["copy"].median()),
        ("best point", table.groupby("bytes")["gigabytes_per_second"].max()),
        ("heuristic", table[table["point"] == "{}"].groupby("bytes")["gigabytes_per_second"].max()),
    ):
        axes.plot(values, marker="o", label=label)
    axes.set(xscale="log", xlabel="bytes read and written", ylabel="GB/s", title=table["gpu"].iloc[0], ylim=(0, None))
    axes.legend()
    return figure
