"""What to measure: the shipped workloads, a user's file of them, or random ones."""

import csv
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from pathlib import Path

import torch

from tma_transpose.perf.cast_jobs import CAST_JOBS
from tma_transpose.perf.drawn_jobs import draw_job, is_drawn
from tma_transpose.perf.jobs import JOBS
from tma_transpose.perf.operations import OPERATIONS, WorkloadOp, operation_of
from tma_transpose.perf.window_jobs import WINDOW_JOBS

SHIPPED = Path(__file__).with_name("workloads.csv")
REQUIRED_COLUMNS = ("dtype", "shape", "dims")
MOST_ELEMENTS = 2**48  # far above any memory, and far below where a size in bytes overflows
SEPARATORS = ",;\t|"
SHORT_DTYPES = {
    "bf16": "bfloat16",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **dict.fromkeys(("fp8", "e4m3"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
}
# The ops with arithmetic that take any shape and any permutation.
RANDOM_OPS = ("add_relu", "silu_gate", "add_other_layout", "bias", "gelu_position", "two_outputs", "cast_both", "scale")
SEGMENTED_OPS = [name for name, operation in OPERATIONS.items() if operation.ends_in_segment_set]
SEGMENTED_SHAPES = ("128 768", "1024 2560", "4096 5120", "16384 7168", "8 64 256", "48 200 320", "256 384 640")


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dims: tuple[int, ...]

    @property
    def columns(self) -> dict[str, str]:
        shape, dims = (" ".join(map(str, numbers)) for numbers in (self.shape, self.dims))
        dtype = str(self.dtype).removeprefix("torch.")
        return {"name": self.name, "group": self.group, "op": self.op, "dtype": dtype, "shape": shape, "dims": dims}

    @property
    def operation(self) -> WorkloadOp:
        return operation_of(self.op)

    def inputs(self, device: str) -> list[torch.Tensor]:
        return self.operation.inputs(self.shape, self.dims, self.dtype, device)


def parse_workload(shape: str, dims: str, dtype: str, op: str = "", name: str = "", group: str = "") -> Workload:
    """With no `dims`, the last two axes are swapped."""
    sizes, op = _integers("shape", shape), op.lower() or "copy"
    dtype = dtype.lower().removeprefix("torch.")
    dtype = SHORT_DTYPES.get(dtype, dtype)
    if not sizes or min(sizes) < 1:
        raise ValueError(f"shape {shape!r} needs one or more sizes, each at least 1")
    if prod(sizes) > MOST_ELEMENTS:
        raise ValueError(f"shape {shape!r} has {prod(sizes)} elements, and the limit is {MOST_ELEMENTS}")
    is_job = op in JOBS or op in WINDOW_JOBS or op in CAST_JOBS or is_drawn(op)
    axes = list(range(len(sizes) + op.count("stack:")))
    swapped = *axes[:-2], *axes[:-3:-1]
    order = tuple(dim + len(axes) * (dim < 0) for dim in _integers("dims", dims)) or swapped
    if sorted(order) != axes:
        raise ValueError(f"dims {dims!r} must name each of the {len(axes)} axes of shape {shape!r} once")
    if not isinstance(element := vars(torch).get(dtype), torch.dtype):
        raise ValueError(f"dtype {dtype!r} is not one of torch's, such as bfloat16 or float32")
    if op not in OPERATIONS and not is_job:
        raise ValueError(f"op {op!r} is not one of {', '.join(OPERATIONS)}")
    if op != "copy" and not is_job and (not element.is_floating_point or element.itemsize == 1):
        raise ValueError(f"op {op!r} needs float16, bfloat16, float32 or float64, not {dtype}")
    if not is_job and operation_of(op).in_ours and (len(sizes) < 2 or order != swapped or element == torch.float64):
        raise ValueError(f"op {op!r} swaps the last two axes of a float16, bfloat16 or float32 tensor")
    if op == "swiglu_1x128" and sizes[-1] % 2:
        raise ValueError(f"op {op!r} halves the last axis, and shape {shape!r} ends in an odd size")
    name = name or f"{op}_{dtype}_{'x'.join(map(str, sizes))}"
    workload = Workload(name, group or "own", op, element, sizes, order)
    if is_job:
        try:
            workload.operation.function(order)(*workload.inputs("meta"))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise ValueError(
                f"op {op!r} does not take {dtype} of shape {shape!r} with dims {order}: {error}"
            ) from error
    return workload


def read_workloads(path: Path = SHIPPED) -> list[Workload]:
    """Lines above the one that names the columns are a title."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(file)
        start = next((place for place, line in enumerate(lines) if _names_columns(line)), None)
        if start is None:
            raise ValueError(f"{path} has no line that names the columns {', '.join(REQUIRED_COLUMNS)}")
        separator = csv.Sniffer().sniff(lines[start], SEPARATORS).delimiter
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file ({error}). Save it as 'CSV UTF-8'.") from error
    header = [cell.lower() for cell in rows[0][1]]
    if missing := [column for column in REQUIRED_COLUMNS if column not in header]:
        raise ValueError(f"{path} has no column {', '.join(missing)}. Line {start + 1} names {header}.")
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}")
    if len(rows) == 1:
        raise ValueError(f"{path} has no workloads below its header")
    return [_read_row(f"{path}, line {line}", header, cells) for line, cells in rows[1:]]


def random_workloads(count: int, seed: int = 0, fused: bool = False) -> Iterator[Workload]:
    """Copies that move 1 MB to 1 GB, of rank 2 to 5. About half of the sizes are round, as in real models.

    With `fused`, each carries one of RANDOM_OPS, whose further tensors come on top.
    """
    generator = random.Random(seed)
    dtypes = ["bfloat16", "float16", "float32", "float64"]
    while count:
        op = generator.choice(RANDOM_OPS) if fused else "copy"
        dtype = generator.choice(dtypes if fused else ["float8_e4m3fn", *dtypes])
        elements = 10 ** generator.uniform(6, 9) / (2 * getattr(torch, dtype).itemsize)
        weights = [generator.uniform(0.1, 1) for _ in range(generator.randint(2, 5))]
        sizes = [max(round(elements ** (weight / sum(weights))), 2) for weight in weights]
        sizes = [size // 16 * 16 if size > 16 and generator.random() < 0.5 else size for size in sizes]
        dims = generator.sample(range(len(sizes)), len(sizes))
        if dims != sorted(dims) and 1e6 <= 2 * prod(sizes) * getattr(torch, dtype).itemsize <= 1e9:
            count -= 1
            yield parse_workload(" ".join(map(str, sizes)), " ".join(map(str, dims)), dtype, op, group="random")


def drawn_workloads(count: int, seed: int = 0) -> Iterator[Workload]:
    """Pads, joins, rolls and their like, on tensors of about 60 MB."""
    generator = random.Random(seed)
    for _ in range(count):
        shape, dims, dtype, op = draw_job(generator)
        yield parse_workload(" ".join(map(str, shape)), " ".join(map(str, dims)), dtype, op, group="drawn")


def segmented_workloads() -> Iterator[Workload]:
    """The form of nvFuser's own transpose benchmark: each swap of two axes, in ranks 2 and 3."""
    for op, dtype, shape in product(SEGMENTED_OPS, ("float16", "bfloat16", "float32"), SEGMENTED_SHAPES):
        for first, second in combinations(axes := range(len(shape.split())), 2):
            dims = " ".join(str({first: second, second: first}.get(axis, axis)) for axis in axes)
            name = f"{op}_{dtype}_{shape.replace(' ', 'x')}_{first}{second}"
            yield parse_workload(shape, dims, dtype, op, name, "segment_set")


def _names_columns(line: str) -> bool:
    """Two of the three are enough, so that the message can name the third."""
    cells = {cell.strip().strip('"') for cell in re.split(f"[{SEPARATORS}]", line.lower())}
    return len(cells.intersection(REQUIRED_COLUMNS)) > 1


def _read_row(place: str, header: list[str], cells: list[str]) -> Workload:
    if any(cells[len(header) :]) or len(cells) <= max(map(header.index, REQUIRED_COLUMNS)):
        raise ValueError(f"{place} has {len(cells)} cells for {len(header)} columns. Put spaces between sizes.")
    row = dict(zip(header, cells, strict=False))
    try:
        return parse_workload(**{key: row.get(key, "") for key in (*REQUIRED_COLUMNS, "op", "name", "group")})
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def _integers(what: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace(",", " ").split()))
    except ValueError as error:
        raise ValueError(f"{what} {text!r} must be integers, with commas or spaces between them") from error
