"""Free-energy features from declared Bayesian networks."""

import importlib
from types import ModuleType

from fedecomp import families, plots
from fedecomp.api import Column, Fitted, Model, Terms, model
from fedecomp.data import batches
from fedecomp.errors import DataError, DeclarationError, FormatError, LimitError, NumericalError
from fedecomp.estimators import (
    FisherFeatures,
    FreeEnergyClassifier,
    FreeEnergyFeatures,
    GenerativeClassifier,
    StackedRidgeClassifier,
    TOPFeatures,
)
from fedecomp.language import (
    chain,
    counts,
    given,
    joint,
    latent,
    mean_field,
    observe,
    param,
    plate,
    point,
    posterior,
    size,
)
from fedecomp.loading import load
from fedecomp.research import choose_granularity, compare_granularities

__all__ = [
    "Column",
    "DataError",
    "DeclarationError",
    "FisherFeatures",
    "Fitted",
    "FormatError",
    "FreeEnergyClassifier",
    "FreeEnergyFeatures",
    "GenerativeClassifier",
    "LimitError",
    "Model",
    "NumericalError",
    "StackedRidgeClassifier",
    "TOPFeatures",
    "Terms",
    "batches",
    "chain",
    "choose_granularity",
    "compare_granularities",
    "counts",
    "families",
    "given",
    "joint",
    "latent",
    "load",
    "mean_field",
    "model",
    "observe",
    "param",
    "plate",
    "plots",
    "point",
    "posterior",
    "size",
]


def __getattr__(name: str) -> ModuleType:
    """`fd.models` is imported on first use, since its declarations import this package."""
    if name != "models":
        raise AttributeError(f"module 'fedecomp' has no attribute {name!r}")
    return importlib.import_module("fedecomp.models")
