"""Which update each shared parameter gets in the M-step.

A parameter with a conjugate family has a closed form of its own. Gaussian parameters whose elements interact are a
*regression*, and those that share factors are solved together. All others move together by gradient steps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from fedecomp.errors import DeclarationError
from fedecomp.graph import Factor, Graph, Variable
from fedecomp.plan.blocks import BlockPlan
from fedecomp.plan.conjugacy import Conjugacy, is_local, multiplied, regressors, spread_of
from fedecomp.plan.neighbours import components
from fedecomp.tensors import is_plate

# Past this size, a parameter that multiplies a function of the data is not worth a Hessian on every pass.
_MAX_NONSEPARABLE_REGRESSION = 256


@dataclass(frozen=True)
class Rule:
    """How some shared parameters are learned. They get a `posterior`, or else their mode."""

    names: tuple[str, ...]
    method: Literal["conjugate", "regression", "gradient"]
    posterior: bool = False


def choose_rules(
    graph: Graph, conjugacy: Conjugacy, posteriors: Collection[str], guarded: Collection[str]
) -> tuple[Rule, ...]:
    """The rules in the order of the M-step. Means come before spreads, which makes the pair an exact maximisation."""
    shared = _shared(graph)
    by_gradient = _by_gradient(graph, conjugacy, posteriors, guarded)
    for name in shared:
        if name in posteriors:
            _check_posterior(graph, conjugacy, name, by_gradient)

    regressed = conjugacy.gaussian.intersection(shared) - conjugacy.elementwise - by_gradient
    modes = [Rule(group, "regression") for group in _regressions(graph, regressed.difference(posteriors))]
    uncertain = [Rule(group, "regression", True) for group in _regressions(graph, regressed.intersection(posteriors))]
    _check_not_multiplied(graph, uncertain)

    conjugate = [name for name in shared if name not in regressed and name not in by_gradient]
    means = [Rule((name,), "conjugate", name in posteriors) for name in conjugate if name in conjugacy.gaussian]
    others = [Rule((name,), "conjugate", name in posteriors) for name in conjugate if name not in conjugacy.gaussian]
    rules = modes + uncertain + means
    if by_gradient:
        rules.append(Rule(graph.ordered(by_gradient), "gradient"))
    return tuple(rules + others)


def guarded_parameters(graph: Graph, continuous: Sequence[BlockPlan]) -> frozenset[str]:
    """The parameters that maximum likelihood would collapse.

    They are those of the prior over a point estimate, or over a latent that alone sets a Gaussian's spread.
    """
    exposed = {name for block in continuous if block.point for name in block.names}
    for factor in graph.factors:
        if not factor.gaussian:
            continue
        names = [name for name in spread_of(factor).link.inputs if not is_plate(name)]
        if not any(graph[name].shared for name in names):
            exposed.update(name for name in names if _is_continuous_latent(graph[name]))
    priors = [factor for factor in graph.factors if factor.variable.name in exposed]
    return frozenset(name for factor in priors for name in _shared_parents(graph, factor))


def _is_continuous_latent(variable: Variable) -> bool:
    """With a support that depends on no other variable."""
    return not variable.states and not variable.is_data and variable.support is not None


def _shared(graph: Graph) -> list[str]:
    return [name for name, variable in graph.variables.items() if variable.shared]


def _shared_parents(graph: Graph, factor: Factor) -> set[str]:
    return {name for name in factor.parents if graph[name].shared}


def _by_gradient(graph: Graph, conjugacy: Conjugacy, posteriors: Collection[str], guarded: Collection[str]) -> set[str]:
    """The parameters without a closed form, and those whose closed form would be slow."""
    names = {name for name in _shared(graph) if name not in conjugacy.conjugates and name not in conjugacy.gaussian}
    for factor in graph.factors:
        parents = _shared_parents(graph, factor).difference(posteriors)
        if factor.gaussian:
            names |= _in_large_nonseparable_mean(graph, factor, parents) - conjugacy.elementwise
        elif not factor.variable.states and len(factor.arguments) > 1 and not parents.isdisjoint({*names, *guarded}):
            # Alternating between a shape and a rate crawls along their ridge, so they move together.
            names |= parents
    return names


def _in_large_nonseparable_mean(graph: Graph, factor: Factor, parameters: set[str]) -> set[str]:
    """The large ones among these parameters in a Gaussian's mean, if that is not affine in all its local inputs."""
    loc = factor.arguments["loc"]
    if not any(is_local(graph, name) for name in loc.inputs.difference(regressors(graph, loc))):
        return set()
    return {name for name in parameters & loc.inputs if graph[name].size > _MAX_NONSEPARABLE_REGRESSION}


def _regressions(graph: Graph, names: Collection[str]) -> list[tuple[str, ...]]:
    """Group Gaussian parameters that share factors, so long as no two in a group are multiplied."""
    groups: list[list[str]] = []
    for name in graph.ordered(names):
        for group in groups:
            if not any(multiplied(graph, name, other) for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return [part for group in groups for part in components(graph, group)]


def _check_posterior(graph: Graph, conjugacy: Conjugacy, name: str, by_gradient: Collection[str]) -> None:
    family = conjugacy.conjugates.get(name)
    if name in by_gradient or graph[name].mask is not None or (family and not family.has_posterior):
        raise DeclarationError(
            f"{name!r} has no posterior in closed form: that needs a conjugate prior and children, no mask=, and a "
            "covariance or precision rather than a Cholesky factor. Leave it out of fd.posterior to learn its mode."
        )


def _check_not_multiplied(graph: Graph, uncertain: Sequence[Rule]) -> None:
    """A factor's density allows for the posterior of one regression only."""
    for factor in graph.factors:
        groups = [rule.names for rule in uncertain if factor.scope.intersection(rule.names)]
        if len(groups) > 1:
            raise DeclarationError(
                f"{groups} are multiplied in {factor.name!r}. Name only one of them in fd.posterior."
            )
