"""Stored results: tidy CSV, in which every row names its format, card and versions."""

from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.console import Console
from rich.table import Table

from tma_transpose.nvfuser.stack import NVFUSER_VERSION, why_no_nvfuser

FORMAT_VERSION = 1
NO_NVFUSER = "none"  # in place of its version, where it had no part in a run
TEXT_COLUMNS = ("gpu", "torch", "nvfuser", "tma_transpose", "name", "group", "shape", "dims")


def own_version() -> str:
    return next((found.version for found in metadata.distributions(name="tma-transpose")), "source")


def provenance(gpu: str, with_nvfuser: bool = True) -> dict[str, Any]:
    nvfuser = NVFUSER_VERSION if with_nvfuser and why_no_nvfuser() is None else NO_NVFUSER
    versions = {"torch": str(torch.__version__), "nvfuser": nvfuser, "tma_transpose": own_version()}
    return {"format_version": FORMAT_VERSION, "gpu": gpu, **versions}


def read_results(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise ValueError(f"{path} does not hold results: {error}") from error
    if "format_version" not in table or set(table["format_version"]) != {FORMAT_VERSION}:
        raise ValueError(f"{path} does not hold results of format version {FORMAT_VERSION}. Choose another file.")
    return table


def write_results(table: pd.DataFrame, path: Path) -> None:
    """An interruption leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    table.convert_dtypes().to_csv(draft, index=False)
    draft.replace(path)


def show(table: pd.DataFrame, title: str) -> None:
    def cell(value: Any) -> str:
        return "" if pd.isna(value) else f"{value:.1f}" if isinstance(value, float) else str(value)

    drawn = Table(*map(str, table.columns), title=title, title_justify="left", box=None)
    for row in table.itertuples(index=False):
        drawn.add_row(*map(cell, row))
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 240
    console.print(drawn)
