"""Writing a file whole or not at all, and reading only one that is whole."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.errors import FormatError
from fedecomp.storage.replacing import replacing

FilePath = str | os.PathLike[str]
# A JSON object: a file's header, or a part of it.
Record = dict[str, Any]

VERSION = 4
_FORMAT = "fedecomp"
_HEADER = "header.json"
# The zip's comment, which ends the file, is the SHA-256 of all that comes before it, in hexadecimal digits.
_SEAL_BYTES = 64
_FIRST_SEALED_VERSION = 2
_READ_BYTES = 2**20


class Arrays(list[np.ndarray]):
    """The arrays of one file. The header refers to each by its position."""

    def add(self, array: ArrayLike) -> int:
        self.append(np.asarray(array))
        return len(self) - 1


def _seal(file: BinaryIO) -> bytes:
    """The seal that this file should end with. The file's position is left where the seal begins."""
    size = file.seek(0, os.SEEK_END) - _SEAL_BYTES
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, size, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, size - start)))
    return digest.hexdigest().encode()


def write(path: FilePath, header: Record, arrays: Arrays, like: Path | None = None) -> None:
    """The file gets the permissions of the one that it replaces, or those of `like`."""
    text = json.dumps({"format": _FORMAT, "version": VERSION, "arrays": len(arrays), **header}, indent=1)
    with replacing(path, like) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = bytes(_SEAL_BYTES)
            archive.writestr(_HEADER, text)
            for i, array in enumerate(arrays):
                with archive.open(f"{i}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        file.write(_seal(file))


def _unpack(file: BinaryIO) -> tuple[Record, Arrays]:
    with zipfile.ZipFile(file) as archive:
        header = json.loads(archive.read(_HEADER))
        if header["format"] != _FORMAT:
            raise ValueError(f"Its format is {header['format']!r}.")
        if header["version"] > VERSION:
            return header, Arrays()
        # Nothing is parsed before it is checked: a damaged array header could give any shape.
        sealed = header["version"] >= _FIRST_SEALED_VERSION
        intact = _seal(file) == file.read() if sealed else archive.testzip() is None
        if not intact:
            raise ValueError("Its checksum is wrong.")
        members = (archive.open(f"{i}.npy") for i in range(header["arrays"]))
        return header, Arrays(np.lib.format.read_array(member, allow_pickle=False) for member in members)


def read(path: FilePath) -> tuple[Record, Arrays]:
    """The header as it was written, in whichever version, and the arrays."""
    with Path(path).open("rb") as file:
        try:
            return _unpack(file)
        except MemoryError:
            raise
        except Exception as error:  # A damaged zip raises errors of a dozen kinds, by the field that was hit.
            raise FormatError(
                f"{path} is not a whole file that fedecomp saved: it is truncated, damaged or of another kind."
            ) from error
