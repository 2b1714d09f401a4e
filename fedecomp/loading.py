"""Opening a saved file."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from fedecomp import storage
from fedecomp.api import Fitted, Model
from fedecomp.api.saving import Path, restore, stored_q
from fedecomp.errors import FormatError

_GALLERY = "fedecomp.models"


def _model(
    record: Mapping[str, Any], arrays: storage.Arrays, given: Model | Callable[..., Model] | None, path: Path
) -> Model:
    if isinstance(given, Model):
        return given
    name = record["name"]
    if given is None:
        gallery = importlib.import_module(_GALLERY)
        if not record["module"].startswith(_GALLERY + ".") or name not in gallery.__all__:
            raise FormatError(
                f"{path} holds a fit of {name}, which is not a shipped model. Pass it: fd.load(path, model={name})."
            )
        given = getattr(gallery, name)
    try:
        arguments = {key: storage.decode_value(value, arrays) for key, value in record["arguments"].items()}
    except LookupError:
        raise FormatError(
            f"The arguments of {name} are not plain data, so {path} lacks them. Pass model={name}(...)."
        ) from None
    return given(**arguments)


def load(path: Path, model: Model | Callable[..., Model] | None = None) -> Any:
    """A saved `Fitted`; from an estimator with a model for each class, a dict from class to `Fitted`.

    No code is run from the file. A shipped model is found by its name. Any other must be passed, as a `Model` or as
    the decorated function, and is checked against the stored graph.
    """
    header, arrays = storage.read(path)
    try:
        found, q = _model(header["model"], arrays, model, path), stored_q(header["model"]["q"])
        bounds = restore(found, header, arrays, path)
        fits = [Fitted(found if found.q == q else found.with_q(q), bound) for bound in bounds]
        classes = storage.decode_value(header["classes"], arrays)
    except LookupError as error:
        raise FormatError(f"{path} is damaged: its header lacks {error}.") from error
    return fits[0] if classes is None else dict(zip(classes, fits, strict=True))
