"""Finds torch and the nvFuser wheel, and checks that the patches were made for them.

Only package metadata is read here, so a mismatch is reported before any native code is loaded.
"""

import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tma_transpose.errors import SetupError

NVFUSER_VERSION = "0.2.36.dev20260301"
NVFUSER_WHEELS = ("nvfuser-cu130-torch210", "nvfuser-cu128-torch210", "nvfuser-cu126-torch210")
TORCH_SERIES = ("2.10", "2.11")
REMEDY = 'For the flag and `schedule`, on x86-64 Linux with Python 3.10 or 3.12, run: pip install ".[nvfuser]"'


@dataclass(frozen=True)
class Stack:
    torch_version: str
    cuda_major: int
    torch_folder: Path
    nvfuser_folder: Path

    @property
    def needs_abi_patch(self) -> bool:
        return not self.torch_version.startswith("2.10.")


def why_no_nvfuser() -> str | None:
    try:
        find_stack()
    except SetupError as error:
        return str(error)
    return None


def find_stack() -> Stack:
    wheels = {name: wheel for name in NVFUSER_WHEELS if (wheel := _installed(name))}
    if not wheels:
        python = ".".join(map(str, sys.version_info[:2]))
        raise SetupError(f"no nvFuser wheel is installed for this Python ({python}). {REMEDY}")
    torch = _installed("torch")
    if torch is None:
        raise SetupError(f"torch is not installed. {REMEDY}")
    if ".".join(torch.version.split(".")[:2]) not in TORCH_SERIES:
        raise SetupError(
            f"the nvFuser patches are made for torch {' and '.join(TORCH_SERIES)}, not {torch.version}. {REMEDY}"
        )
    torch_folder = Path(str(torch.locate_file("torch")))
    cuda = re.search(r"^cuda\b.*'(\d+)\.(\d+)'", (torch_folder / "version.py").read_text(), re.MULTILINE)
    if cuda is None:
        raise SetupError(f"torch {torch.version} is not a CUDA build, which nvFuser needs even with no GPU. {REMEDY}")

    name, nvfuser = next(iter(wheels.items()))
    if nvfuser.version != NVFUSER_VERSION:
        raise SetupError(f"the patches are made for nvFuser {NVFUSER_VERSION}, not {nvfuser.version}. {REMEDY}")
    if not name.startswith(f"nvfuser-cu{cuda[1]}"):
        raise SetupError(
            f"torch is built for CUDA {cuda[1]}.{cuda[2]}, and {name} is not. "
            f"Replace it with nvfuser-cu{cuda[1]}{cuda[2]}-torch210=={NVFUSER_VERSION}"
        )
    return Stack(torch.version, int(cuda[1]), torch_folder, Path(str(nvfuser.locate_file("nvfuser_common"))))


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)
