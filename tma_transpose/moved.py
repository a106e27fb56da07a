"""Module paths of version 0.1.0, which programs and pickles name. Each imports the module that has its job."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = ("codegen", "frontends")
MOVED = {
    **{f"planning.{name}": f"ir.{name}" for name in ("analysis", "expressions", "integers", "problem", "views")},
    **{f"frontends.{name}": f"pytorch.{name}" for name in ("cast", "fuse", "permute")},
    **{f"frontends.{name}": f"nvfuser.{name}" for name in ("flag", "scheduled")},
    **{f"codegen.{name}": f"nvfuser.{name}" for name in ("axis_graph", "native", "schedule", "stack")},
    "frontends.command": "command",
    "frontends.explain": "explanation",
    "frontends.targets": "targets",
    "perf.benchmark": "perf.bench_command",
    "perf.parameter_sweep": "perf.sweep_command",
}


class MovedModules:
    """A finder and a loader. Python asks it last, and it answers only for those paths."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != __package__ or old not in (*PACKAGES, *MOVED):
            return None
        return ModuleSpec(name, self, is_package=old in PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{new}")
