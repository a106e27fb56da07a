"""Keeps the classes of a changing length on disk, so that a later process plans none of them again."""

import marshal
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from tma_transpose.cache_folder import cache_folder, code_in, fingerprint, read_checked, store_checked
from tma_transpose.heuristics.costs import costs_of
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime import nvrtc

PACKAGE = Path(__file__).parent.parent
FOLDERS = tuple(
    PACKAGE / name for name in (".", "ir", "planning", "validators", "heuristics", "kernels", "runtime", "pytorch")
)


class StoredClass(NamedTuple):
    """Of its first shape, with the code that `symbols.replay` wrote and the constants in that."""

    analysis: Analysis
    plan: Plan
    numbers: list[int]
    code: bytes
    constants: dict[str, Any]

    @classmethod
    def of(cls, analysis: Analysis, plan: Plan, numbers: list[int], replayed: Any) -> "StoredClass":
        names = replayed.__code__.co_names
        constants = {name: value for name, value in replayed.__globals__.items() if name in names}
        return cls(analysis, plan, numbers, marshal.dumps(replayed.__code__), constants)

    @property
    def replayed(self) -> Callable[..., Any]:
        return FunctionType(marshal.loads(self.code), dict(self.constants))


class Shelf:
    """The classes that are filed under these facts. A change of the package, the card or its costs retires them."""

    def __init__(self, gpu: Gpu, *facts: object) -> None:
        versions = sys.version, nvrtc.version(), code_in(FOLDERS)
        self._path = cache_folder() / "classes" / fingerprint(facts, gpu, costs_of(gpu), versions)
        entry = read_checked(self._path)
        self.classes: list[StoredClass] = [] if entry is None else pickle.loads(entry)

    def add(self, new: StoredClass) -> None:
        store_checked(self._path, pickle.dumps([*self.classes, new]))
