"""Splitting each sample's free energy into named columns."""

from fedecomp.terms.columns import Column, Terms
from fedecomp.terms.decomposition import Decomposition
from fedecomp.terms.scores import Scores

__all__ = ["Column", "Decomposition", "Scores", "Terms"]
