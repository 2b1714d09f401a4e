"""Pictures of fits, terms and classifiers. Each function returns a matplotlib figure; matplotlib is an extra."""

from fedecomp.plots.classifiers import accuracy, confusion, roc, weights
from fedecomp.plots.fits import history, parts, posterior, term_maps, terms
from fedecomp.plots.network import graph

__all__ = ["accuracy", "confusion", "graph", "history", "parts", "posterior", "roc", "term_maps", "terms", "weights"]
