"""Compiles csrc_patches against the installed wheels, once for all processes."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from tma_transpose.cache_folder import cache_folder, fingerprint, store
from tma_transpose.errors import SetupError
from tma_transpose.nvfuser.stack import Stack

# A wheel has them inside the package, and a checkout beside it.
SOURCES = next(filter(Path.is_dir, (Path(__file__).parents[up] / "csrc_patches" for up in (1, 2))))
LIBRARIES = ("torch_abi", "offline_device", "bindings")
_failures: dict[tuple[str, ...], str] = {}  # by compiler, since each attempt may take a minute


@contextlib.contextmanager
def built_patches(stack: Stack) -> Iterator[Path]:
    """A folder with one `.so` for each of LIBRARIES. It may be temporary, so load them inside the block."""
    sources = [file for file in SOURCES.rglob("*") if file.is_file()]
    key = fingerprint(stack.torch_version.split("+")[0], stack.cuda_major, sys.implementation.cache_tag, files=sources)
    cached = cache_folder() / "patches" / key
    with contextlib.ExitStack() as held:
        if not _is_complete(cached):
            # Where the cache cannot be written, each process builds its own copy and needs no lock.
            with contextlib.suppress(OSError):
                cached.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(cached / "lock"))
        if _is_complete(cached):
            yield cached
            return
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))
        _compile(stack, scratch)
        for name in LIBRARIES:
            store(cached / f"{name}.so", (scratch / f"{name}.so").read_bytes())
        store(cached / "checksum", _checksum(scratch))
        yield scratch


def _is_complete(folder: Path) -> bool:
    """Loading a library that is cut short ends the process."""
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    return fingerprint(files=(folder / f"{name}.so" for name in LIBRARIES)).encode()


def _compile(stack: Stack, folder: Path) -> None:
    compiler = tuple(shlex.split(os.environ.get("CXX") or "g++"))
    if compiler in _failures:
        raise SetupError(_failures[compiler])
    if shutil.which(compiler[0]) is None:
        raise SetupError(
            f"the C++ compiler {compiler[0]!r} was not found, and the nvFuser patches need one. "
            "Install g++ 12 or later (apt install g++), or name a compiler in CXX."
        )
    includes = [f"-I{path}" for path in _include_folders(stack)]
    links = [
        f"-L{stack.nvfuser_folder}/lib",
        "-lnvfuser_codegen",
        f"-L{stack.torch_folder}/lib",
        "-lc10",
        "-ltorch_cpu",
    ]
    print("tma_transpose: building the nvFuser patches. This happens once and takes about a minute.", file=sys.stderr)
    for name in LIBRARIES:
        command = [*compiler, "-shared", "-fPIC", "-O1", "-std=c++20", "-DNDEBUG", "-w", *includes]
        command += [str(SOURCES / f"{name}.cpp"), "-o", str(folder / f"{name}.so")]
        command += ["-fvisibility=hidden", *links] if name == "bindings" else []
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            _failures[compiler] = (
                f"{compiler[0]} failed on {name}.cpp; the patches need g++ 12 or later. "
                f"A new process, or another CXX, tries again.\n{result.stderr[-3000:]}"
            )
            raise SetupError(_failures[compiler])


def _include_folders(stack: Stack) -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise SetupError(f"Python's headers are not in {python}. Install them (apt install python3-dev).")
    cuda = "cu13/include" if stack.cuda_major == 13 else "cuda_runtime/include"
    return [
        SOURCES / "missing_headers",
        stack.nvfuser_folder / "include/nvfuser",
        # torch's own CUDA headers come first, as they fix the layout of cudaDeviceProp. They lack crt/.
        _inside_package("nvidia", cuda),
        _inside_package("triton", "backends/nvidia/include"),
        stack.torch_folder / "include",
        stack.torch_folder / "include/torch/csrc/api/include",
        python,
    ]


def _inside_package(package: str, folder: str) -> Path:
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        if (found := Path(root) / folder).is_dir():
            return found
    raise SetupError(f"the CUDA headers in {package}/{folder} are missing. Reinstall torch with its dependencies.")
