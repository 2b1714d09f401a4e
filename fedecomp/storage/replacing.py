"""Replacing a file in one step, so that a write which fails or is killed leaves the old file and nothing else."""

from __future__ import annotations

import glob
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_WINDOWS = sys.platform == "win32"
if not _WINDOWS:
    import fcntl

_OPEN_FILES = Path("/proc/self/fd")
_UNIQUE = "[0-9a-f]" * 32


def _open_unnamed(folder: Path, mode: int) -> int | None:
    """A file that vanishes with its process unless it is given a name. Only Linux has them, on most file systems."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _open_named(path: Path, mode: int) -> int:
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | getattr(os, "O_BINARY", 0), mode)
        _lock(descriptor)
        if path.exists():  # Until it was locked, another writer could take it for abandoned.
            return descriptor
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    """Mark a file as being written, until it is closed or its process dies. Windows does so by itself."""
    if not _WINDOWS:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove_abandoned(target: Path) -> None:
    """Remove what killed writes of this target left, where they had no unnamed file."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{_UNIQUE}.partial"):
        with suppress(OSError):
            if _WINDOWS:
                partial.unlink()
                continue
            with partial.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """Give a file the old one's mode, and its group and owner as far as this user may."""
    if _WINDOWS:
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


@contextmanager
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[BinaryIO]:
    """A new file, open for writing and reading, which takes the place of `path` if the block ends without an error.

    It gets the permissions of the file that it replaces, or those of `like`.
    """
    target = Path(path).resolve()
    template = target if like is None else like
    old = template.stat() if template.exists() else None
    mode = 0o666 if old is None else 0o600
    _remove_abandoned(target)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    unnamed = _open_unnamed(target.parent, mode)
    try:
        with open(_open_named(partial, mode) if unnamed is None else unnamed, "r+b") as file:
            _lock(file.fileno())
            if old is not None:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # Only with a src_dir_fd, which an absolute path ignores, does Python follow the link.
                os.link(_OPEN_FILES / str(unnamed), partial, src_dir_fd=unnamed, follow_symlinks=True)
            if _WINDOWS:
                file.close()
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
