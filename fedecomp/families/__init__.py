"""Exponential families: log densities as polynomials in statistics, and their conjugate posteriors."""

from fedecomp.families import builtin  # noqa: F401  (registers the built-in families)
from fedecomp.families.conjugates import NORMAL, Conjugate, find_conjugate, register_conjugate
from fedecomp.families.densities import log_density
from fedecomp.families.family import VALUE, Family, find_family, register_family
from fedecomp.families.statistics import (
    IDENTITY,
    LOG,
    LOG1M,
    VARIANCE,
    Statistic,
    function,
    log_determinant,
    power,
    precision_matrix,
)
from fedecomp.families.supports import Support, support_of

__all__ = [
    "IDENTITY",
    "LOG",
    "LOG1M",
    "NORMAL",
    "VALUE",
    "VARIANCE",
    "Conjugate",
    "Family",
    "Statistic",
    "Support",
    "find_conjugate",
    "find_family",
    "function",
    "log_density",
    "log_determinant",
    "power",
    "precision_matrix",
    "register_conjugate",
    "register_family",
    "support_of",
]
