"""Writing a file whole or not at all, and reading only one that is whole."""

from __future__ import annotations

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedecomp.errors import FormatError

VERSION = 1
_FORMAT = "fedecomp"
_HEADER = "header.json"


class Arrays(list[np.ndarray]):
    """The arrays of one file. The header refers to each by its position."""

    def add(self, array: Any) -> int:
        self.append(np.asarray(array))
        return len(self) - 1


def write(path: str | os.PathLike[str], header: dict[str, Any], arrays: Arrays) -> None:
    """Write beside the target, then rename over it."""
    target = Path(path).resolve()
    text = json.dumps({"format": _FORMAT, "version": VERSION, "arrays": len(arrays), **header}, indent=1)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, text)
                for i, array in enumerate(arrays):
                    with archive.open(f"{i}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read(_HEADER))
                if header["format"] != _FORMAT:
                    raise KeyError(_FORMAT)
                newer = header["version"] > VERSION
                members = [] if newer else [archive.open(f"{i}.npy") for i in range(header["arrays"])]
                arrays = Arrays(np.lib.format.read_array(member, allow_pickle=False) for member in members)
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            OSError,
            RuntimeError,
        ) as error:
            raise FormatError(
                f"{path} is not a whole file that fedecomp saved: it is truncated, damaged or of another kind."
            ) from error
    if newer:
        raise FormatError(
            f"{path} has format version {header['version']}, newer than the {VERSION} that this "
            "fedecomp reads. Upgrade fedecomp."
        )
    return header, arrays
