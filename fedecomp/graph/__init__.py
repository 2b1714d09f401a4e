"""The factor graph of a declaration, found by tracing its body with JAX.

`trace` runs the body twice: to find its variables (`discovery`), and with each variable as an input (`recording`). The
second run gives a `Program`, a flat list of JAX operations. Each argument of a distribution is a `Link` into that
program, and a `Graph` holds the variables and the factors with their links (`structure`).

The other files prove things about links: their form in a continuous variable (`forms`), their dependence on discrete
ones (`elements`), their range (`bounds`), and that their indices stay inside their tables (`reads`, `index_checks`).
"""

from fedecomp.graph.discovery import Sizes
from fedecomp.graph.elements import is_additive
from fedecomp.graph.fingerprints import Fingerprint
from fedecomp.graph.forms import Form, form_of, interacts, is_compared, selection
from fedecomp.graph.index_checks import check_indices
from fedecomp.graph.links import Link
from fedecomp.graph.recording import KEY
from fedecomp.graph.references import current, is_lagged, lagged, with_references
from fedecomp.graph.structure import Factor, Graph, Variable
from fedecomp.graph.tracing import parameter_shapes, trace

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
    "is_compared",
    "is_lagged",
    "lagged",
    "parameter_shapes",
    "selection",
    "trace",
    "with_references",
]
