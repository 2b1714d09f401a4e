"""The factor graph of a declaration, found by tracing its body with JAX."""

from fedecomp.graph.elements import is_additive
from fedecomp.graph.fingerprints import Fingerprint
from fedecomp.graph.forms import Form, form_of, interacts, selection
from fedecomp.graph.indexing import check_indices
from fedecomp.graph.program import Link
from fedecomp.graph.references import current, is_lagged, lagged, with_references
from fedecomp.graph.structure import Factor, Graph, Variable
from fedecomp.graph.tracing import KEY, Sizes, parameter_shapes, trace

__all__ = [
    "KEY",
    "Factor",
    "Fingerprint",
    "Form",
    "Graph",
    "Link",
    "Sizes",
    "Variable",
    "check_indices",
    "current",
    "form_of",
    "interacts",
    "is_additive",
    "is_lagged",
    "lagged",
    "parameter_shapes",
    "selection",
    "trace",
    "with_references",
]
