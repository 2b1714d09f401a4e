"""The file format: a zip of one JSON header and NumPy arrays. Reading it runs no code."""

from fedecomp.storage.archive import VERSION, Arrays, write
from fedecomp.storage.fingerprints import difference, fingerprint, signature
from fedecomp.storage.migrations import read
from fedecomp.storage.records import decode_run, decode_value, encode_run, encode_value

__all__ = [
    "VERSION",
    "Arrays",
    "decode_run",
    "decode_value",
    "difference",
    "encode_run",
    "encode_value",
    "fingerprint",
    "read",
    "signature",
    "write",
]
