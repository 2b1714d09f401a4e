"""The file format: a zip of one JSON header and NumPy arrays. Reading it runs no code."""

from fedecomp.storage.archive import VERSION, Arrays, FilePath, Record, write
from fedecomp.storage.fingerprints import check_fingerprint, encode_fingerprint
from fedecomp.storage.migrations import read
from fedecomp.storage.records import decode_q, decode_run, decode_value, encode_q, encode_run, encode_value

__all__ = [
    "VERSION",
    "Arrays",
    "FilePath",
    "Record",
    "check_fingerprint",
    "decode_q",
    "decode_run",
    "decode_value",
    "encode_fingerprint",
    "encode_q",
    "encode_run",
    "encode_value",
    "read",
    "write",
]
