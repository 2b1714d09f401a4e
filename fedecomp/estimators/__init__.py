"""scikit-learn transformers and classifiers built on declared models."""

from fedecomp.estimators.classifiers import FreeEnergyClassifier, GenerativeClassifier
from fedecomp.estimators.features import FreeEnergyFeatures
from fedecomp.estimators.scores import FisherFeatures, TOPFeatures
from fedecomp.estimators.stacking import StackedRidgeClassifier

__all__ = [
    "FisherFeatures",
    "FreeEnergyClassifier",
    "FreeEnergyFeatures",
    "GenerativeClassifier",
    "StackedRidgeClassifier",
    "TOPFeatures",
]
