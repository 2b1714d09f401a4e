"""A model's `Fingerprint` in the form that a file stores, and the check of a model against it.

The header's "graph" holds the part of the description that any version of JAX and NumPyro gives alike. Its
"fingerprint" holds each parameter's mask and bounds, and the checksums of `probes.py` in place of the program's hash.
"""

from __future__ import annotations

import hashlib

import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.errors import FormatError
from fedecomp.graph import Fingerprint, Graph, Variable
from fedecomp.plan import Plan
from fedecomp.storage.archive import Arrays, FilePath, Record
from fedecomp.storage.migrations import agreeing_factors_in_version_1
from fedecomp.storage.probes import agreeing_factors, encode_checksums, factor_with_unprobed_plate
from fedecomp.storage.records import decode_run

_ADVICE = "Pass the model that was fitted, with the same arguments."


def encode_fingerprint(plan: Plan, params: Parameters, arrays: Arrays) -> Record:
    """The header's entries "graph" and "fingerprint"."""
    return {
        "graph": _encode_description(plan.graph),
        "fingerprint": {"parameters": _restrictions(plan.graph), **encode_checksums(plan, params, arrays)},
    }


def check_fingerprint(header: Record, arrays: Arrays, plan: Plan, path: FilePath) -> None:
    """Raise unless the plan's model is the one whose fit the file holds."""
    stored, found = header["graph"], _encode_description(plan.graph)
    for name in stored | found:
        if stored.get(name) != found.get(name) or list(stored).index(name) != list(found).index(name):
            raise FormatError(
                f"{path} holds a fit of another model than {plan.graph.name}: there {name!r} is "
                f"{stored.get(name, 'absent')}, and here it is {found.get(name, 'absent')}, or it is declared in "
                f"another place. {_ADVICE}"
            )
    difference = _difference_of_bodies(header, arrays, plan)
    if difference is not None:
        raise FormatError(f"{path} holds a fit of another model: {plan.graph.name} {difference}. {_ADVICE}")


def _difference_of_bodies(header: Record, arrays: Arrays, plan: Plan) -> str | None:
    """How a body with the stored description departs from the stored one, in words; None if it does not."""
    params = decode_run(header["fits"][0], arrays).params
    if header["version"] == 1:
        agrees = agreeing_factors_in_version_1(arrays[header["checksums"]], plan, params)
    else:
        record, restrictions = header["fingerprint"], _restrictions(plan.graph)
        for name, digest in record["parameters"].items():
            if restrictions.get(name) != digest:
                return f"gives {name!r} another mask or constraint"
        factor = factor_with_unprobed_plate(record, plan.graph)
        if factor is not None:
            return f"lets the arguments of {factor.name!r} depend on another plate's index"
        agrees = agreeing_factors(record, arrays, plan, params)
    if agrees.all():
        return None
    return f"computes the arguments of {plan.graph.factors[agrees.argmin()].name!r} in another way"


def _encode_description(graph: Graph) -> Record:
    return {
        name: {
            "role": variable.role,
            "shape": list(variable.shape),
            "plates": list(variable.plates),
            "states": variable.states,
            "per_sample": variable.per_sample,
            "factors": [[factor.distribution, sorted(factor.parents)] for factor in factors],
        }
        for name, (variable, factors) in Fingerprint(graph).description.items()
    }


def _restrictions(graph: Graph) -> dict[str, str]:
    """By parameter, a digest of its mask and of its support's bounds."""
    return {name: _restriction(variable) for name, variable in graph.declared.items() if variable.role == "param"}


def _restriction(parameter: Variable) -> str:
    digest = hashlib.sha256(bytes([parameter.support.event_dim]))
    mask = np.broadcast_to(True if parameter.mask is None else parameter.mask, parameter.shape)
    digest.update(np.packbits(mask != 0).tobytes())
    elementwise = getattr(parameter.support, "base_constraint", parameter.support)
    for name, default in (("lower_bound", -np.inf), ("upper_bound", np.inf)):
        digest.update(np.asarray(getattr(elementwise, name, default), "<f8").tobytes())
    return digest.hexdigest()[:16]
