"""The folder that keeps built patches, compiled kernels and classes of shapes between processes."""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Iterable
from functools import cache
from pathlib import Path

logger = logging.getLogger("tma_transpose")


def cache_folder() -> Path:
    if chosen := os.environ.get("TMA_TRANSPOSE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tma_transpose"


def fingerprint(*facts: object, files: Iterable[Path] = ()) -> str:
    """A name for a cache entry that changes with any of the facts or files."""
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


@cache
def code_in(folders: tuple[Path, ...]) -> str:
    files = (file for folder in folders for file in folder.iterdir() if file.suffix in (".py", ".cuh", ".h", ".cpp"))
    return fingerprint(files=files)


def read_checked(path: Path) -> bytes | None:
    """What `store_checked` wrote there, unless it is missing or damaged."""
    try:
        checksum, _, entry = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return entry if checksum == _checksum(path, entry) else None


def store_checked(path: Path, entry: bytes) -> None:
    store(path, _checksum(path, entry) + b"\n" + entry)


def _checksum(path: Path, entry: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + entry).hexdigest().encode()


def store(path: Path, content: bytes) -> None:
    """Write an entry whole or not at all. A folder that refuses it costs only time later."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        logger.warning("cannot cache %s, so the next process will build it again: %s", path, error)
        with contextlib.suppress(OSError):
            draft.unlink()
