"""An independent judge: -log p(x), and the free energy of a given Q, for any small declared model.

It runs the model's own body on concrete values and asks NumPyro for the densities. Of the library it uses only the
hook that stands in for the statements. Every plate is unrolled into scalar *sites*. Discrete sites are enumerated, and
for each configuration z the log density must be quadratic in the vector u of real latent sites:

    log p(x, z, u) = constant[z] + linear[z] u - u' precision[z] u / 2

Usage: `Judge(model, X).evidence(params)`, or `Judge(model, X).joint(params, X[0]).free_energy(q)`.
"""

import functools
import itertools
import math
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from judged_joint import Joint, Site
from numpyro import distributions

from fedecomp.language import listening

try:
    from fedecomp.settings import engine_settings
except ImportError:  # The judge also runs against version 0.1.0, to show that it finds that version's faults.
    engine_settings = functools.partial(jax.enable_x64, True)

_BATCH = 32
# The body runs on few rows, so it is compiled with the least effort.
_COMPILER = {"xla_backend_optimization_level": 0} | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# NumPyro writes log 0 as the lowest finite number in places.
_LOG_ZERO = -1e300


class Variable(NamedTuple):
    role: str  # "latent", "observed" or "given". A per-sample parameter counts as a latent.
    shape: tuple[int, ...]
    plates: tuple[str, ...]
    dtype: type
    states: int = 0  # Of a variable that can be enumerated.
    family: str = ""


def _count_states(distribution):
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    if distribution.support is distributions.constraints.boolean:
        return 2
    bound = getattr(distribution.support, "upper_bound", None)
    return int(bound) + 1 if distribution.is_discrete and isinstance(bound, int | np.integer) else 0


def _log_density(distribution, value, known):
    """log p of the entries of `value` that are `known`, with the others marginalised."""
    while isinstance(distribution, distributions.Independent | distributions.ExpandedDistribution):
        distribution = distribution.base_dist
    if isinstance(distribution, distributions.MultinomialLogits):  # It gives NaN for no count at a logit of -inf.
        distribution = distributions.MultinomialProbs(distribution.probs, distribution.total_count)
    if known is not None and isinstance(distribution, distributions.MultivariateNormal):
        # An unknown entry is replaced by an independent standard Normal at 0, whose density is then taken out.
        both = known[..., :, None] & known[..., None, :]
        covariance = jnp.where(both, distribution.covariance_matrix, np.eye(value.shape[-1]))
        marginal = distributions.MultivariateNormal(jnp.where(known, distribution.loc, 0), covariance)
        return marginal.log_prob(jnp.where(known, value, 0)).sum() + (~known).sum() * math.log(2 * math.pi) / 2
    log_p = jnp.where(distribution.support(value), distribution.log_prob(value), -np.inf)
    if known is not None:
        log_p = jnp.where(known.all(tuple(range(-distribution.event_dim, 0))), log_p, 0)
    return log_p.sum()


class _Last:
    def __init__(self, inputs):
        self._inputs = inputs

    def __getitem__(self, name):
        return self._inputs["last", name]

    __getattr__ = __getitem__


class _Run:
    """One run of the body, for one element of each plate. Without `inputs` it only takes note of the variables.

    The keys of `inputs` are (kind, name), with the kinds "param", "index", "now", "last" and "known".
    """

    def __init__(self, judge, inputs=None):
        self.judge, self.inputs, self.plates, self.log_densities = judge, inputs, (), {}

    def size(self, name):
        return self.judge.size(name)

    @contextmanager
    def plate(self, name, size):
        self.judge.plates[name] = size or self.judge.plates.get(name)
        outer, self.plates = self.plates, (*self.plates, name)
        yield jnp.zeros((), int) if self.inputs is None else self.inputs["index", name]
        self.plates = outer

    def _value(self, name, variable):
        if self.inputs is not None:
            return self.inputs["now", name]
        self.judge.variables[name] = variable
        return jnp.zeros(variable.shape, variable.dtype)

    def _own_shape(self, name):
        return tuple(self.size(axis) for axis in self.judge.axes(name) if axis not in self.plates)

    def param(self, name, shape, constraint, prior, init, mask, per_sample):
        shape = (shape,) if np.isscalar(shape) else tuple(shape)
        if per_sample:
            value = self._value(name, Variable("latent", shape, (), float))
        else:
            self.judge.param_shapes[name] = shape
            value = jnp.zeros(shape) if self.inputs is None else self.inputs["param", name]
        if prior is not None and self.inputs is not None:
            self.log_densities[name, "all" if per_sample else "prior"] = _log_density(prior, value, None)
        return value

    def given(self, name):
        plates = tuple(plate for plate in self.plates if plate in self.judge.axes(name))
        dtype = np.result_type(*(self.judge.read(sample, name) for sample in self.judge.samples))
        return self._value(name, Variable("given", self._own_shape(name), plates, dtype.type))

    def variable(self, role, name, distribution, then):
        shape = self._own_shape(name) if role == "observed" else distribution.shape()
        dtype = int if distribution.is_discrete else float
        states, family = _count_states(distribution), type(distribution).__name__
        value = self._value(name, Variable(role, shape, self.plates, dtype, states, family))
        if self.inputs is not None:
            steps = {"all": distribution} if then is None else {"first": distribution, "rest": then(_Last(self.inputs))}
            for step, found in steps.items():
                self.log_densities[name, step] = _log_density(found, value, self.inputs.get(("known", name)))
        return value


def _dependencies(jaxpr, keys):
    """For each output, the keys of the inputs that it is computed from."""
    sources = {variable: {key} for variable, key in zip(jaxpr.invars, keys, strict=True)}

    def of(variables):
        return set().union(*(sources.get(v, ()) for v in variables if not isinstance(v, Literal)))

    for equation in jaxpr.eqns:
        sources.update(dict.fromkeys(equation.outvars, of(equation.invars)))
    return [of([output]) for output in jaxpr.outvars]


def _probes(size):
    """The points 0, e_i, -e_i and e_i + e_j, which determine a quadratic, and one more to check it on."""
    eye = np.eye(size)
    pairs = [eye[i] + eye[j] for i, j in itertools.combinations(range(size), 2)]
    return np.array([np.zeros(size), *eye, *-eye, *pairs, *[np.cos(np.arange(size) + 1) * 2][:size]])


def _quadratic(values, size):
    """The constant, linear part and precision of each row of `values`, which holds a function at `_probes`."""
    possible = values[:, :1] > _LOG_ZERO
    if np.isnan(values).any() or ((values > _LOG_ZERO) != possible).any():
        raise NotImplementedError("The judge needs densities that are numbers, and Gaussian in the real latents.")
    constant = np.where(possible[:, 0], values[:, 0], -np.inf)
    rises = np.where(possible, values, 0) - np.where(possible, values[:, :1], 0)
    up, down = rises[:, 1 : size + 1], rises[:, size + 1 : 2 * size + 1]
    linear, precision = (up - down) / 2, -(up + down)[:, None] * np.eye(size)
    for column, (i, j) in enumerate(itertools.combinations(range(size), 2), 2 * size + 1):
        precision[:, i, j] = precision[:, j, i] = up[:, i] + up[:, j] - rises[:, column]
    point = _probes(size)[-1]
    error = np.abs(linear @ point - precision @ point @ point / 2 - rises[:, -1])
    if not (error <= 1e-9 * (1 + np.abs(values).max(1))).all():
        raise NotImplementedError("The judge needs densities that are Gaussian in the real latents.")
    return constant, linear, precision


class Judge:
    """A model with samples that settle its sizes. Each sample is a dict of arrays; NaN is missing."""

    def __init__(self, model, samples):
        self.declaration, self.samples = model.declaration, samples
        if any(axes.counts for axes in self.declaration.data.values()):
            raise NotImplementedError("The judge needs a sequence of tokens in place of fd.counts.")
        self.variables, self.plates, self.param_shapes = {}, {}, {}
        with engine_settings():
            jax.eval_shape(lambda: self._run(None))
            self._blank = self._blank_inputs()
            body, outputs = jax.make_jaxpr(self._run, return_shape=True)(self._blank)
        self.factors = sorted(outputs)
        self.reads = dict(zip(self.factors, _dependencies(body.jaxpr, sorted(self._blank)), strict=True))
        self._rows = jax.jit(
            lambda rows: jax.lax.map(lambda row: jnp.stack(jaxpr_as_fun(body)(*jax.tree.leaves(row))), rows),
            compiler_options=_COMPILER,
        )

    def _run(self, inputs):
        with listening(run := _Run(self, inputs)):
            self.declaration.body(**self.declaration.arguments)
        return run.log_densities

    def _blank_inputs(self):
        inputs = {("param", name): np.zeros(shape) for name, shape in self.param_shapes.items()}
        inputs |= {("index", plate): np.zeros((), int) for plate in self.plates}
        for name, variable in self.variables.items():
            inputs["now", name] = inputs["last", name] = np.zeros(variable.shape, variable.dtype)
            if variable.role == "observed":
                inputs["known", name] = np.ones(variable.shape, bool)
        return inputs

    def axes(self, name):
        return self.declaration.axes(name).names

    def read(self, sample, name):
        """An input as numbers: declared labels become their positions."""
        labels = self.declaration.categories.get(name)
        return np.asarray(sample[name]) if labels is None else np.vectorize(labels.index, [int])(sample[name])

    def length(self, axis, sample):
        lengths = (np.shape(sample[n])[self.axes(n).index(axis)] for n in sample if axis in self.axes(n))
        return self.plates.get(axis) or next(lengths)

    def size(self, name):
        if name in self.declaration.categories:
            return len(self.declaration.categories[name])
        if name in self.samples[0]:
            return 1 + int(max(np.nanmax(sample[name], initial=1) for sample in self.samples))
        return self.length(name, self.samples[0])

    def cut(self, sample, lengths):
        """A sample with its plates cut to these lengths."""
        ends = {name: tuple(slice(lengths.get(axis)) for axis in self.axes(name)) for name in sample}
        return {name: np.asarray(values)[ends[name]] for name, values in sample.items()}

    def has_children(self, name):
        return any(
            ("last", name) in keys or (("now", name) in keys and child != name)
            for (child, _), keys in self.reads.items()
        )

    def elements(self, name, sample):
        """The positions of a variable in its plates."""
        return np.ndindex(*(self.length(plate, sample) for plate in self.variables[name].plates))

    def _values(self, sample, points):
        """The value of every site, with NaN for latent and missing ones."""
        values = {}
        for name, variable in self.variables.items():
            for element in self.elements(name, sample):
                if variable.role == "latent":
                    own = np.full(variable.shape, np.nan)
                else:
                    at = dict(zip(variable.plates, element, strict=True))
                    own = self.read(sample, name)[tuple(at.get(axis, slice(None)) for axis in self.axes(name))]
                values |= {Site(name, element, i): float(x) for i, x in enumerate(np.ravel(own))}
        return values | points

    def joint(self, params, sample, points=None):
        """p(x, z, u) for one sample. `points` holds real latent sites at these values."""
        values = self._values(sample, points or {})
        states, real = {}, []
        for site in (site for site, value in values.items() if np.isnan(value)):
            variable = self.variables[site.name]
            if variable.states and (variable.role == "latent" or self.has_children(site.name)):
                states[site] = variable.states
            elif variable.role == "latent" or self.has_children(site.name):
                real.append(site)
        joint = Joint(states, real, {site: value for site, value in values.items() if not np.isnan(value)})
        for name, step in (factor for factor in self.factors if factor[1] != "prior"):
            for element in self.elements(name, sample):
                if step == "all" or (step == "first") == (element[-1] == 0):
                    self._add_factor(joint, params, (name, step), element)
        return joint

    def _places(self, factor, at):
        """For each scalar that a factor reads at these plate indices: its input, its position there, and its site."""
        for kind, name in sorted(self.reads[factor]):
            if kind in ("now", "last"):
                element = tuple(at[plate] for plate in self.variables[name].plates)
                element = element if kind == "now" else (*element[:-1], element[-1] - 1)
                for i in range(math.prod(self.variables[name].shape)):
                    yield (kind, name), i, Site(name, element, i)

    def _add_factor(self, joint, params, factor, element):
        """Evaluate one factor at one element, for each state of its discrete sites and probe of its real ones."""
        at = dict(zip(self.variables[factor[0]].plates, element, strict=True))
        places = list(self._places(factor, at))
        discrete = [site for *_, site in places if site in joint.states]
        real = [site for *_, site in places if site in joint.real]
        shape = [joint.states[site] for site in discrete]
        grid = np.array([(*z, *u) for z in np.ndindex(*shape) for u in _probes(len(real))])
        columns = joint.known | dict(zip(discrete + real, grid.T, strict=True))
        rows = self._repeated(params, at, len(grid))
        for key, i, site in places:
            rows[key if site in columns else ("known", site.name)].reshape(len(grid), -1)[:, i] = columns.get(site, 0)
        values = self._evaluate(rows, len(grid))[:, self.factors.index(factor)].reshape(math.prod(shape), -1)
        joint.add(discrete, real, *_quadratic(values, len(real)))

    def _repeated(self, params, at, count):
        inputs = self._blank | {("param", name): np.asarray(params[name], float) for name in self.param_shapes}
        inputs |= {("index", plate): np.asarray(index) for plate, index in at.items()}
        return {key: np.repeat(value[None], count, 0) for key, value in inputs.items()}

    def _evaluate(self, rows, count):
        """(rows, factors). All batches have one shape, so the body is compiled once."""
        batches = [np.arange(start, start + _BATCH) % count for start in range(0, count, _BATCH)]
        with engine_settings():
            return np.concatenate([self._rows({key: x[batch] for key, x in rows.items()}) for batch in batches])[:count]

    def evidence(self, params):
        """-log p(x) of each sample."""
        return np.array([self.joint(params, sample).evidence() for sample in self.samples])

    def log_prior(self, params, fixed=()):
        """The log density of the shared parameters that are not `fixed`, or None unless each has a declared prior."""
        free = [name for name in self.param_shapes if name not in fixed]
        if any((name, "prior") not in self.factors for name in free):
            return None
        log_densities = self._evaluate(self._repeated(params, {}, 1), 1)[0]
        return sum(log_densities[self.factors.index((name, "prior"))] for name in free)
