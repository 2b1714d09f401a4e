"""Free-energy features from declared Bayesian networks."""

import importlib
from typing import TYPE_CHECKING

from fedecomp import families
from fedecomp.api import Column, Fitted, Model, Terms, model
from fedecomp.data import batches
from fedecomp.errors import DataError, DeclarationError, FormatError, LimitError, NumericalError
from fedecomp.execution import provenance as _provenance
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

_provenance.record_import()

# These are imported on first use: scikit-learn takes as long as JAX, and the models' declarations import this package.
_SUBPACKAGES = ("estimators", "models", "plots", "research")
_HOME = {
    "FisherFeatures": "estimators",
    "FreeEnergyClassifier": "estimators",
    "FreeEnergyFeatures": "estimators",
    "GenerativeClassifier": "estimators",
    "StackedRidgeClassifier": "estimators",
    "TOPFeatures": "estimators",
    "choose_granularity": "research",
    "compare_granularities": "research",
}

if TYPE_CHECKING:
    import fedecomp.models as models  # type: ignore[import-not-found]  # noqa: F401
    from fedecomp import estimators as estimators
    from fedecomp import plots
    from fedecomp import research as research
    from fedecomp.estimators import (
        FisherFeatures,
        FreeEnergyClassifier,
        FreeEnergyFeatures,
        GenerativeClassifier,
        StackedRidgeClassifier,
        TOPFeatures,
    )
    from fedecomp.research import choose_granularity, compare_granularities
else:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"fedecomp.{name}")
        if name in _HOME:
            return getattr(importlib.import_module(f"fedecomp.{_HOME[name]}"), name)
        raise AttributeError(f"module 'fedecomp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES, *_HOME})
