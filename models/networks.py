"""Discrete Bayesian networks from a list of edges."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from jax import Array
from numpyro.distributions import Categorical
from numpyro.distributions.constraints import simplex

import fedecomp as fd
from fedecomp.errors import DeclarationError

Node = str | int


def _parents(edges: Iterable[tuple[Node, Node]], nodes: Iterable[Node]) -> dict[str, list[str]]:
    """Each node's parents in the order of their edges, with every node after its parents. Names become text."""
    parents: dict[str, list[str]] = {}
    for parent, child in dict.fromkeys((str(parent), str(child)) for parent, child in edges):
        parents.setdefault(parent, [])
        parents.setdefault(child, []).append(parent)
    for node in nodes:
        parents.setdefault(str(node), [])
    try:
        return {node: parents[node] for node in TopologicalSorter(parents).static_order()}
    except CycleError as error:
        raise DeclarationError(f"The edges hold the cycle {' -> '.join(error.args[1])}. Remove one of them.") from None


@fd.model(categories=lambda categories: {str(node): labels for node, labels in (categories or {}).items()})
def discrete_network(
    edges: Sequence[tuple[Node, Node]],
    hidden: Mapping[Node, int] | None = None,
    categories: Mapping[Node, Sequence[object]] | None = None,
    nodes: Sequence[Node] | None = None,
) -> None:
    """Each node is drawn from the row of its table `NODE_table` that its parents' values pick.

    `edges` holds (parent, child) pairs; a table has one axis for each parent, in the order of their edges, and then
    the node's own. `hidden` gives the number of states of each node that is never observed, and `categories` the
    labels of observed ones. A node without edges is named in `nodes` or in `categories`.
    Data: a DataFrame or a dict with a column of codes or labels for each observed node.
    """
    parents = _parents(edges, [*(() if nodes is None else nodes), *(categories or {})])
    states = {str(node): count for node, count in (hidden or {}).items()}
    if unknown := sorted(states.keys() - parents.keys()):
        raise DeclarationError(f"hidden names {unknown}, which no edge has. The nodes are {list(parents)}.")
    sizes = {node: states[node] if node in states else fd.size(node) for node in parents}
    values: dict[str, Array] = {}
    for node, above in parents.items():
        table = fd.param(f"{node}_table", tuple(sizes[name] for name in (*above, node)), simplex)
        declare = fd.latent if node in states else fd.observe
        values[node] = declare(node, Categorical(table[tuple(values[name] for name in above)]))
