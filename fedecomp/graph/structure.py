"""Variables, factors and the graph that holds them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpyro.distributions.constraints import Constraint

from fedecomp.families import Family
from fedecomp.graph.links import Link
from fedecomp.graph.opening import opened
from fedecomp.graph.program import Interval, Program
from fedecomp.graph.reads import Read, reads
from fedecomp.graph.references import current, lagged, with_references
from fedecomp.settings import engine_settings
from fedecomp.tensors import SAMPLE, is_plate, plate_dim


def plate_name(dim: str) -> str:
    """The plate whose index is the program's input of this name. It is the inverse of `plate_dim`."""
    return dim.removeprefix(SAMPLE)


@dataclass(frozen=True, eq=False)
class Variable:
    """A parameter, latent, observed or given variable, as one element of its plates sees it.

    Attributes:
        role: "param", "latent", "observed" or "given".
        shape: The shape of its value in one element.
        axes: The names of its own axes.
        plates: The plates that it stands in, outermost first.
        states: The number of values if it is discrete, else 0.
        support: Its NumPyro constraint; None if that depends on other variables.
        event_dims: How many trailing axes one draw spans.
        integer: Whether it is a given that holds whole numbers, with no fixed number of states.
        counts: Whether its data is a bag of counts.
        per_sample: Whether it is a parameter that is estimated anew for each sample.
        init: A parameter's start, if the model gives one.
        mask: False where a parameter is held at zero.
        source: The declared name. It differs from `name` for one copy of a discrete latent with batch axes.
        copy: That copy's position.
    """

    name: str
    role: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    plates: tuple[str, ...] = ()
    states: int = 0
    support: Constraint = None
    event_dims: int = 0
    integer: bool = False
    counts: bool = False
    per_sample: bool = False
    init: np.ndarray | None = None
    mask: np.ndarray | None = None
    source: str = ""
    copy: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shared(self) -> bool:
        """Whether it has one value for all samples."""
        return self.role == "param" and not self.per_sample

    @property
    def is_data(self) -> bool:
        return self.role in ("observed", "given")

    @property
    def enumerated(self) -> bool:
        """Whether its children are evaluated once for each of its states."""
        return self.states > 0 and self.shape == ()

    @property
    def dims(self) -> tuple[str, ...]:
        """Its own axes, as the dimensions of a `Tensor`."""
        return tuple("#" + axis for axis in self.axes)

    @property
    def time(self) -> str:
        """The dimension along which `last` steps."""
        return plate_dim(self.plates[-1])

    def copies(self) -> list[Variable]:
        """One scalar variable for each element of a discrete latent with batch axes. Any other is its only copy."""
        if self.role != "latent" or not self.states or not self.shape:
            return [self]
        return [replace(self, name=f"{self.name}{list(i)}", shape=(), axes=(), copy=i) for i in np.ndindex(self.shape)]


@dataclass(frozen=True, eq=False)
class Factor:
    """p(variable | parents), or a parameter's prior.

    Attributes:
        step: "first" or "rest" for the two factors of a chain, else "".
        distribution: The name of its distribution, such as "Normal".
        family: Its log density as a polynomial in statistics, if the distribution has one.
        arguments: How each argument of the distribution is computed.
        log_density: The traced log density, for a distribution that has no `family`.
        constraints: What each argument must satisfy.
        event_dims: How many trailing axes one draw spans.
    """

    variable: Variable
    step: str
    distribution: str
    family: Family | None
    arguments: Mapping[str, Link]
    log_density: Link | None
    constraints: Mapping[str, Constraint | None]
    event_dims: int

    @property
    def name(self) -> str:
        source = self.variable.source
        return f"{source}.first" if self.step == "first" else source

    @property
    def links(self) -> list[Link]:
        return [self.log_density] if self.log_density else list(self.arguments.values())

    @cached_property
    def inputs(self) -> frozenset[str]:
        """All that its links read: variables, references and plate indices."""
        return frozenset().union(*(link.inputs for link in self.links))

    @cached_property
    def parents(self) -> frozenset[str]:
        """The variables and references that it is conditioned on."""
        return frozenset(name for name in self.inputs if not is_plate(name)) - {self.variable.name}

    @property
    def scope(self) -> frozenset[str]:
        return self.parents | {self.variable.name}

    @property
    def gaussian(self) -> bool:
        """Whether its log density is a quadratic form."""
        return self.family is not None and not self.family.products

    @property
    def batch_dims(self) -> dict[str, int]:
        """The variable's own axes along which its draws are independent."""
        count = len(self.variable.shape) - self.event_dims
        return dict(zip(self.variable.dims[:count], self.variable.shape[:count], strict=True))


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced model.

    Attributes:
        declared: The variables in the order of declaration.
        plates: Each plate's length if all samples must have it, else None.
        sizes: The answers that the body got from `fd.size`, and the lengths of the inputs' own axes.
        draws: For a trace made for sampling, a draw of each variable by step.
    """

    name: str
    program: Program
    declared: Mapping[str, Variable]
    factors: tuple[Factor, ...]
    plates: Mapping[str, int | None]
    sizes: Mapping[str, int]
    draws: Mapping[tuple[str, str], Link] = field(default_factory=dict)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The declared variables, with each discrete latent that has batch axes split into its copies."""
        return {copy.name: copy for variable in self.declared.values() for copy in variable.copies()}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {name: rank for rank, name in enumerate([*map(lagged, self.variables), *self.variables])}

    def __getitem__(self, name: str) -> Variable:
        return self.variables[current(name)]

    def ordered(self, names: Iterable[str]) -> tuple[str, ...]:
        """These names, each once. References come first, and each kind is in the order of declaration."""
        return tuple(sorted(set(names), key=self._ranks.__getitem__))

    @cached_property
    def touching(self) -> dict[str, list[Factor]]:
        """The factors that each variable stands in, at either step."""
        found: dict[str, list[Factor]] = {name: [] for name in self.variables}
        for factor in self.factors:
            for name in set(map(current, factor.scope)):
                found[name].append(factor)
        return found

    @cached_property
    def factor_of(self) -> dict[Link, Factor]:
        return {link: factor for factor in self.factors for link in factor.links}

    def children(self, name: str) -> list[Factor]:
        """The factors that have this variable, or a reference to it, as a parent."""
        return [factor for factor in self.touching[name] if name in map(current, factor.parents)]

    def states(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of these names that are enumerated, in order."""
        return self.ordered(name for name in names if not is_plate(name) and self[name].enumerated)

    @cached_property
    def opened(self) -> Program:
        """The program with the indexing inside its branches and loops laid open."""
        with engine_settings():
            return opened(self.program)

    @cached_property
    def reads(self) -> list[Read]:
        """The operations that index a table."""
        return reads(self.opened)

    @cached_property
    def doubtful_reads(self) -> list[Read]:
        """The reads that must stay inside their tables, but for which intervals alone do not prove it."""
        return [read for read in self.reads if not read.stays_inside() and not read.may_leave_table]

    @cached_property
    def capacities(self) -> dict[str, int]:
        """The length that a plate always gets in memory: its fixed one, or that of the shortest table it indexes."""
        fixed = {plate: length for plate, length in self.plates.items() if length is not None}
        with engine_settings():
            tables = {plate: self._tables_indexed_by(plate) for plate in self.plates if plate not in fixed}
        return {plate: min(lengths) for plate, lengths in tables.items() if lengths} | fixed

    def _tables_indexed_by(self, plate: str) -> list[int]:
        """The length of each axis of a table that the plate's index picks from and must stay inside."""
        index = plate_dim(plate)
        lookups = {op: indices for factor in self.factors for link in factor.links for op, indices in link.lookups}
        lengths = []
        for op, indices in lookups.items():
            read = Read(self.program, op)
            for axis, name in indices.items():
                if name == index and read.confines(index, read.shape[axis]):
                    lengths.append(read.shape[axis])
        return lengths

    @cached_property
    def ranges(self) -> dict[str, Interval]:
        """The least and greatest value of every index that the graph alone bounds."""
        return index_ranges(self.variables.values(), self.plates)


def index_ranges(variables: Iterable[Variable], plates: Mapping[str, int | None]) -> dict[str, Interval]:
    """The least and greatest value of each discrete variable, at either step, and of each fixed plate's index."""
    ranges: dict[str, Interval] = {plate_dim(plate): (0, length - 1) for plate, length in plates.items() if length}
    for variable in variables:
        if variable.states:
            ranges |= dict.fromkeys(with_references(variable.name), (0, variable.states - 1))
    return ranges
