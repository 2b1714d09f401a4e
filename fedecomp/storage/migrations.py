"""Bringing what earlier releases saved up to date."""

from __future__ import annotations

from typing import Any

import numpy as np


def upgrade_generative_classifier(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `GenerativeClassifier`. Release 0.1.0 had no `priors`: its classes were equal."""
    if "priors" in state:
        return state
    upgraded = state | {"priors": "equal"}
    if "classes_" in state:
        classes = len(state["classes_"])
        upgraded["class_prior_"] = np.full(classes, 1 / classes)
    return upgraded
