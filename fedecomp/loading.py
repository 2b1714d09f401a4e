"""Opening a saved file."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from fedecomp import storage
from fedecomp.api import Fitted, Model
from fedecomp.api.saving import decode_fits
from fedecomp.errors import FormatError
from fedecomp.storage import Arrays, FilePath, Record

_SHIPPED_MODELS = "fedecomp.models"


def load(path: FilePath, model: Model | Callable[..., Model] | None = None) -> Any:
    """A saved `Fitted`; from an estimator with a model for each class, a dict from class to `Fitted`.

    No code is run from the file. A shipped model is found by its name. Any other must be passed, as a `Model` or as
    the decorated function, and is checked against the stored graph.
    """
    header, arrays = storage.read(path)
    try:
        if not isinstance(model, Model):
            function = _shipped_function(header["model"], path) if model is None else model
            model = function(**_stored_arguments(header["model"], arrays, path))
        states = decode_fits(model.declaration, header, arrays, path)
        stored_q = states[0].schema.declaration.q
        classes = storage.decode_value(header["classes"], arrays)
    except LookupError as error:
        raise FormatError(f"{path} is damaged: its header lacks {error}.") from error
    if model.q != stored_q:
        model = model.with_q(stored_q)
    fits = [Fitted(model, state) for state in states]
    return fits[0] if classes is None else dict(zip(classes, fits, strict=True))


def _shipped_function(record: Record, path: FilePath) -> Callable[..., Model]:
    name, shipped = record["name"], importlib.import_module(_SHIPPED_MODELS)
    if not record["module"].startswith(_SHIPPED_MODELS + ".") or name not in shipped.__all__:
        raise FormatError(
            f"{path} holds a fit of {name}, which is not a shipped model. Pass it: fd.load(path, model={name})."
        )
    return getattr(shipped, name)


def _stored_arguments(record: Record, arrays: Arrays, path: FilePath) -> dict[str, Any]:
    name = record["name"]
    try:
        return {key: storage.decode_value(value, arrays) for key, value in record["arguments"].items()}
    except LookupError:
        raise FormatError(
            f"The arguments of {name} are not plain data, so {path} lacks them. Pass model={name}(...)."
        ) from None
