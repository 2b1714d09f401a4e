"""The file format: a zip of one JSON header and NumPy arrays. Reading it runs no code."""

from fedecomp.storage.archive import VERSION, Arrays, read, write
from fedecomp.storage.records import checksums, decode_run, decode_value, encode_run, encode_value, signature

__all__ = [
    "VERSION",
    "Arrays",
    "checksums",
    "decode_run",
    "decode_value",
    "encode_run",
    "encode_value",
    "read",
    "signature",
    "write",
]
