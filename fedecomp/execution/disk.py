"""The folder in which compiled code outlasts a process: bytes by key, private to the user and bounded in size.

No lock is needed. A file is written under a temporary name and then renamed, so a reader sees all of it or none. It
begins with a checksum of its key and content, so one that is damaged or misnamed counts as absent. Whatever the file
system refuses is skipped, since the code can always be compiled again.
"""

from __future__ import annotations

import hashlib
import math
import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

_PLACE, _SIZE = "FEDECOMP_CACHE", "FEDECOMP_CACHE_MB"
_OFF = ("off", "0", "false", "no")
_DEFAULT_MB = 512
_SUFFIX = ".executable"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Listing thousands of files takes as long as a small compilation. So trimming leaves this share of the room free, and
# a process trims again only when it has filled that.
_SLACK = 1 / 16
_written_since_trim: dict[Path, float] = {}


@dataclass(frozen=True)
class Folder:
    """Holds at most `room` bytes, and drops the files that were used least recently."""

    path: Path
    room: float

    def read(self, key: str) -> bytes | None:
        """None unless the file is whole, and only this user can have written it."""
        path = self.path / (key + _SUFFIX)
        try:
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def write(self, key: str, content: bytes) -> None:
        size = _CHECKSUM_BYTES + len(content)
        if size > self.room / 2:
            return
        with suppress(OSError):
            # With this suffix, what a killed process leaves behind is trimmed like any other file.
            descriptor, temporary = tempfile.mkstemp(_SUFFIX, "partial-", self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_checksum(key, content), content])
                os.replace(temporary, self.path / (key + _SUFFIX))
            finally:
                Path(temporary).unlink(missing_ok=True)
            written = _written_since_trim[self.path] = _written_since_trim.get(self.path, math.inf) + size
            if written > _SLACK * self.room:
                self._trim()

    def _trim(self) -> None:
        _written_since_trim[self.path] = 0
        files = {}
        for path in self.path.glob("*" + _SUFFIX):
            with suppress(FileNotFoundError):  # Another process may be trimming too.
                files[path] = path.stat()
        excess = sum(status.st_size for status in files.values()) - (1 - _SLACK) * self.room
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess <= 0:
                break
            with suppress(OSError):
                path.unlink()
            excess -= files[path].st_size


def open_folder() -> Folder | None:
    """The folder that the environment asks for. None if it is turned off, cannot be made, or is not private."""
    place = os.environ.get(_PLACE, "")
    if place.lower() in _OFF:
        return None
    room = _megabytes() * 2**20
    try:
        root = Path(place).expanduser() if place else platformdirs.user_cache_path("fedecomp", appauthor=False)
        path = root / "compiled"
        for level in (root, path):
            level.mkdir(0o700, parents=True, exist_ok=True)
        return Folder(path, room) if _is_private(path.stat()) else None
    except (OSError, RuntimeError):  # The latter is for a user without a home.
        return None


def _megabytes() -> float:
    text = os.environ.get(_SIZE) or str(_DEFAULT_MB)
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"The environment variable {_SIZE} must be a number of megabytes, such as 200; got {text!r}.")
    return float(text)


def _checksum(key: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(content)
    return checksum.digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether it is this user's, and no other may write it. On Windows the profile's access list sees to that."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
