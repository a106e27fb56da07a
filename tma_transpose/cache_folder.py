"""The folder that keeps built patches and compiled kernels between processes."""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Iterable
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
