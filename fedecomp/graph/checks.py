"""Mistakes that show in a traced graph."""

from __future__ import annotations

from fedecomp.errors import DeclarationError
from fedecomp.families import support_of
from fedecomp.graph.forms import form_of
from fedecomp.graph.index_checks import check_indices
from fedecomp.graph.references import current, is_lagged
from fedecomp.graph.structure import Factor, Graph, plate_name
from fedecomp.language import Declaration
from fedecomp.tensors import is_plate, plate_dim


def check_graph(graph: Graph, declaration: Declaration) -> None:
    """Raise a DeclarationError for the first mistake that is found."""
    _check_inputs(graph, declaration)
    for factor in graph.factors:
        _check_plates(graph, factor)
        _check_constraints(graph, factor)
    for variable in graph.declared.values():
        if variable.counts:
            _check_bag(graph, variable.name, declaration.axes(variable.name).names[-1])
    _check_derivatives(graph)
    check_indices(graph)


def _check_inputs(graph: Graph, declaration: Declaration) -> None:
    if not any(variable.role == "observed" for variable in graph.declared.values()):
        raise DeclarationError(f"{graph.name} observes nothing. Declare its data with fd.observe.")
    inputs = [name for name, variable in graph.declared.items() if variable.is_data]
    for option, names in (("data", declaration.data), ("categories", declaration.categories)):
        if unknown := [name for name in names if name not in inputs]:
            raise DeclarationError(
                f"{option}= names {unknown[0]!r}, which is neither observed nor given. The inputs are {inputs}."
            )


def _check_plates(graph: Graph, factor: Factor) -> None:
    """A variable may depend only on what has a single value in each of its own elements."""
    child = factor.variable
    for name in factor.inputs:
        plates = (plate_name(name),) if is_plate(name) else graph[name].plates
        if not set(plates) <= set(child.plates):
            raise DeclarationError(
                f"{child.source!r} depends on {plate_name(name)!r}, which varies along the plates {plates}. "
                f"Declare {child.source!r} inside those plates."
            )
        if is_lagged(name) and (factor.step != "rest" or plates != child.plates):
            raise DeclarationError(
                f"{child.source!r} uses {name} outside a then= of the plate {plates[-1]!r}. Give {child.source!r} a "
                "then= of its own in that plate, and read the step before from its `last`."
            )
        if child.shared and not graph[name].shared:
            raise DeclarationError(
                f"The prior of {child.name!r} depends on {name!r}, which differs between samples. "
                "Declare it with fd.latent or per_sample=True."
            )


def _check_constraints(graph: Graph, factor: Factor) -> None:
    """An argument that is a variable, as it stands, must be able to hold all of that variable's values."""
    for argument, link in factor.arguments.items():
        needed = support_of(factor.constraints.get(argument))
        for name in link.inputs:
            if is_plate(name) or graph[name].is_data:
                continue
            support = graph[name].support
            if not any(support is too_wide for too_wide in needed.too_wide):
                continue
            form = form_of(link, name)
            if form and form.plain:
                raise DeclarationError(
                    f"{name!r} is the {argument} of {factor.variable.source!r}, which must be {needed.name}, but it "
                    f"ranges over {support}. Declare it with the constraint or a distribution that is {needed.name}."
                )


def _check_derivatives(graph: Graph) -> None:
    """Continuous latents and parameters need gradients, so they must not pass through a callback."""
    for op in graph.program.ops:
        if op.differentiated.isdisjoint(("pure_callback", "io_callback")):
            continue
        names = graph.program.names(op.inputs)
        variables = [graph[name] for name in sorted(names) if current(name) in graph.variables]
        if hidden := [v.name for v in variables if not v.is_data and not v.states]:
            raise DeclarationError(
                f"{hidden[0]!r} passes through a callback, which JAX cannot differentiate. Write that step in "
                "jax.numpy, or give it a derivative with jax.custom_jvp."
            )


def _check_bag(graph: Graph, name: str, plate: str) -> None:
    """Counts keep neither the order of the tokens nor which is which, so nothing may depend on those."""
    bag = graph[name]
    if not bag.enumerated or bag.plates[-1] != plate:
        raise DeclarationError(
            f"{name!r} is given as counts, so it must be one Categorical in the innermost plate {plate!r}."
        )
    for variable in graph.declared.values():
        if variable is bag or plate not in variable.plates:
            continue
        if variable.is_data or variable.plates != bag.plates:
            raise DeclarationError(
                f"{variable.name!r} stands in the plate {plate!r}, but counts of {name!r} do not say which token is "
                f"which. Give {name!r} as a sequence of tokens instead of fd.counts."
            )
    for factor in graph.factors:
        uses_order = factor.step or plate_dim(plate) in factor.inputs
        if plate in factor.variable.plates and uses_order:
            raise DeclarationError(
                f"{factor.variable.source!r} uses the order of the plate {plate!r}, but counts of {name!r} have none. "
                f"Give {name!r} as a sequence of tokens instead of fd.counts."
            )
