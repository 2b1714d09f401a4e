"""Handing sample weights, and other metadata, to a scikit-learn classifier: by its requests, or by keyword."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, MethodMapping, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from fedecomp.data import count_samples, take_samples


def router_to(classifier: BaseEstimator, owner: str) -> MetadataRouter:
    """The routing from the `fit` of the class named `owner` to that of `classifier`."""
    requests = get_routing_for_object(classifier)
    if _is_silent_on_weights(classifier):
        # It shares its owner's weights, so it asks nothing of its owner's callers.
        requests.fit.add_request(param="sample_weight", alias=False)
    mapping = MethodMapping().add(caller="fit", callee="fit")
    return MetadataRouter(owner=owner).add(classifier=requests, method_mapping=mapping)


def fit_arguments(
    classifier: BaseEstimator, owner: str, weight: np.ndarray | None, metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """The keyword arguments by which `classifier.fit` gets the weights, and what it requests of `metadata`."""
    if get_config()["enable_metadata_routing"]:
        router = router_to(classifier, owner)
        router.validate_metadata(method="fit", params=metadata)
        offered = dict(metadata) if weight is None else {**metadata, "sample_weight": weight}
        arguments = dict(router.route_params(caller="fit", params=offered)["classifier"]["fit"])
        if not _is_silent_on_weights(classifier):
            return arguments
    elif metadata:
        raise TypeError(
            f"{owner}.fit got the unexpected arguments {sorted(metadata)}. To pass them on to the classifier, call "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    else:
        arguments = {}
    if weight is not None:
        arguments[_weight_keyword(classifier)] = weight
    return arguments


def at_rows(arguments: Mapping[str, Any], rows: np.ndarray, samples: int) -> dict[str, Any]:
    """The arguments, with those that have an entry for each of the `samples` cut down to `rows`."""
    taken = dict(arguments)
    for name, value in arguments.items():
        is_array = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
        if is_array and count_samples(value) == samples:
            taken[name] = take_samples(value, rows)
    return taken


def _is_silent_on_weights(classifier: BaseEstimator) -> bool:
    """Whether the classifier routes nothing itself, and has been told neither to request weights nor to refuse them."""
    requests = get_routing_for_object(classifier)
    return isinstance(requests, MetadataRequest) and requests.fit.requests.get("sample_weight") is None


def _weight_keyword(classifier: BaseEstimator) -> str:
    """The keyword by which `classifier.fit` takes weights without metadata routing.

    A pipeline passes them to its last step. A wrapper that takes any keyword, such as a search, passes them to its
    `estimator`.
    """
    if isinstance(classifier, Pipeline):
        name, last = classifier.steps[-1]
        is_placeholder = last is None or isinstance(last, str)  # For a search to fill in.
        return f"{name}__{'sample_weight' if is_placeholder else _weight_keyword(last)}"
    if has_fit_parameter(classifier, "sample_weight"):
        return "sample_weight"
    parameters = inspect.signature(classifier.fit).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(f"{type(classifier).__name__}.fit takes no sample_weight; drop it or use another classifier.")
    inner = getattr(classifier, "estimator", None)
    return "sample_weight" if inner is None else _weight_keyword(inner)
