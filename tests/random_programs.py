"""Random programs from a seed, as Python source: a model, its parameters, its data and some Qs to try.

The source defines `model`, `params`, `draw`, `X` and `qs`. It runs on its own, so it can be pasted and shrunk.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from random_links import LONGEST, Links, Value, pick

# The plates of each group of statements, in the order of declaration.
LAYOUTS = {
    ((),): 3,
    ((), ("time",)): 4,
    ((), ("time",), ()): 1,
    ((), ("unit",), ("unit", "time")): 2,
    ((), ("time",), ("unit",)): 1.5,
    (("time",), ("unit", "time")): 2,
    (("time",), ("time", "unit")): 0.5,
    (("unit",), ("time",), ("unit", "time")): 1.5,
}
EMISSIONS = {"Normal": 8, "MultivariateNormal": 1.5, "Categorical": 3, "Bernoulli": 2, "Poisson": 1.5}
EMISSIONS |= dict.fromkeys(["Binomial", "Multinomial", "Exponential", "Gamma", "Beta", "StudentT", "Laplace"], 0.25)
GAUSSIAN = {"Normal": 3, "MultivariateNormal": 1}
# By family of an observation or type of a `given`: how its values are drawn.
DRAWS = {
    **dict.fromkeys([*GAUSSIAN, "StudentT", "Laplace", "real", "vector"], "rng.normal(size={shape})"),
    **dict.fromkeys(["Categorical", "Bernoulli", "category"], "rng.integers({states}, size={shape})"),
    **dict.fromkeys(["Poisson", "Binomial", "integer"], "rng.integers(4, size={shape})"),
    **dict.fromkeys(["Exponential", "Gamma"], "rng.gamma(2, size={shape})"),
    "Beta": "rng.beta(2, 2, size={shape})",
    "Multinomial": "rng.multinomial(4, [0.3, 0.3, 0.4], size={shape}[:-1])",
    "bool": "rng.random({shape}) < 0.5",
    "label": 'rng.choice(["low", "mid", "high"], size={shape} or None)',
    "whole real": "rng.choice([-2.0, -1.0, 1.0, 3.0], size={shape})",
}
GIVENS = {"bool": "flag", "integer": "whole", "category": "state", "label": "state"}
GIVENS |= {"whole real": "nonzero", "real": "real", "vector": "real"}
# By role of a parameter: its constraint, a prior and how its value is drawn.
ROLES = {
    "table": ("constraints.simplex", "Dirichlet(np.full({last}, 2.0))", "simplex(rng, *{shape})"),
    "chance": ("constraints.unit_interval", "Beta(2.0, 2.0)", "rng.uniform(0.1, 0.9, {shape})"),
    "mean": ("constraints.real", "Normal(0.0, 2.0)", "rng.normal(0, {spread}, {shape})"),
    "slope": ("constraints.real", "Normal(0.0, 1.0)", "rng.normal(0, {spread} / 2, {shape})"),
    "rate": ("constraints.positive", "Gamma(2.0, 1.0)", "rng.uniform(0.5, 3, {shape})"),
    "precision": ("constraints.positive", "Gamma(3.0, 2.0)", "rng.uniform(0.7, 1.4, {shape})"),
    "scale": ("constraints.positive", None, "rng.uniform(0.8, 1.3, {shape})"),
    "covariance": ("constraints.positive_definite", None, "covariances(rng, *{shape}[:-1])"),
}
# What one sample may hold, for the judge to stay quick.
MAX_CONFIGURATIONS, MAX_REAL_SITES = 2**11, 16
USUAL_SIZE = 7  # See `_Writer.size`.
HEADER = """\
import jax.numpy as jnp
import numpy as np
from checks import covariances, simplex
from jax import lax
from numpyro.distributions import *
from random_programs import with_gaps, with_zeros

import fedecomp as fd
"""


class Node(NamedTuple):
    name: str
    role: str  # "latent", "observe" or "given"
    family: str  # A distribution, or the type of a `given`.
    group: int
    plates: tuple[str, ...]
    shape: tuple[int, ...] = ()
    states: int = 0

    def value(self, prefix=""):
        """How its children read it; None if it has none."""
        if self.role == "given":
            kind = GIVENS[self.family]
        elif self.states:
            kind = "state"
        elif self.role == "latent":
            kind = "gaussian"
        elif self.family in (*GAUSSIAN, "Poisson") and math.prod(self.shape) < 4:
            kind = "real"
        else:
            return None
        return Value(prefix + self.name, kind, self.shape, self.states)


def with_gaps(rng, values, share, whole_vectors=False):
    """Values with some missing."""
    shape = (*np.shape(values)[:-1], 1) if whole_vectors else np.shape(values)
    return np.where(rng.random(shape) < share, np.nan, values)


def with_zeros(rng, table):
    """A table of probabilities with some zeros, though never a whole row of them."""
    kept = table * ((rng.random(table.shape) < 0.6) | (table == table.max(-1, keepdims=True)))
    return kept / kept.sum(-1, keepdims=True)


class _Writer:
    def __init__(self, seed, rng):
        self.seed, self.rng = seed, rng
        self.links, self.layout = Links(self.rng), pick(self.rng, LAYOUTS)
        self.chance, self.plates = self.links.chance, sorted({plate for group in self.layout for plate in group})
        self.nodes = self.draw_nodes()
        self.statements = {node.name: self.statement(node) for node in self.nodes if node.role != "given"}
        self.nodes = [node for node in self.nodes if node.role != "given" or self.has_children(node)]
        self.inputs = [node for node in self.nodes if node.role != "latent"]
        self.ragged = [plate for plate in self.plates if any(plate in node.plates for node in self.inputs)]
        self.gaps = pick(self.rng, {0: 3, 0.25: 2})
        self.hidden = [node for node in self.nodes if node.role == "latent" or self.is_hidden_where_missing(node)]
        self.lengths = self.draw_lengths()
        self.kind = pick(self.rng, {"automatic": 3, "exact": 2, "factorised": 2, "blocks": 2, "point": 1})

    def draw_nodes(self):
        """One to three latents, one or two observations and up to two givens. The last group has an observation."""
        rng, last = self.rng, len(self.layout) - 1
        gaussian = pick(rng, {0: 7, 0.5: 1.5, 1: 1.5})
        groups = rng.permutation(last + 1).tolist() + rng.integers(last + 1, size=2).tolist()
        copies, states = pick(rng, [2, 3]), pick(rng, {2: 2, 3: 1})
        nodes = []
        for name in "gh"[: pick(rng, {0: 5, 1: 3, 2: 1})]:
            family, group = pick(rng, list(GIVENS)), int(rng.integers(last + 1))
            shape, count = (2,) if family == "vector" else (), 3 if GIVENS[family] == "state" else 0
            nodes.append(Node(name, "given", family, group, self.layout[group], shape, count))
        for name, group in zip("abc"[: pick(rng, {1: 4, 2: 4, 3: 1})], groups, strict=False):
            shape = (copies,) if self.chance(0.3) else ()
            if self.chance(gaussian):
                family, shape, count = pick(rng, GAUSSIAN), (2,) if shape or self.chance(0.2) else (), 0
                family = family if shape else "Normal"
            else:
                family = pick(rng, {"Categorical": 3, "Bernoulli": 1})
                count = 2 if shape or family == "Bernoulli" else states if self.chance(0.8) else 5 - states
            nodes.append(Node(name, "latent", family, group, self.layout[group], shape, count))
        for name, group in zip("xy"[: pick(rng, {1: 7, 2: 3})], [last, int(rng.integers(last + 1))], strict=False):
            family = pick(rng, GAUSSIAN) if self.chance(gaussian / 2) else pick(rng, EMISSIONS)
            shapes = {(): 3, (copies,): 8 if any(node.shape == (copies,) for node in nodes) else 1}
            shapes |= {
                "Normal": {(1,): 0.3, (9,): 0.3, (int(rng.integers(65, 80)),): 0.6},
                "MultivariateNormal": {(): 0, (9,): 0.5},
                "Multinomial": {(): 0, (copies,): 0, (3,): 1},
                "Bernoulli": {(70,): 0.3},
            }.get(family, {})
            shape = pick(rng, shapes)
            count = {"Categorical": int(rng.integers(2, 5)), "Bernoulli": 2}.get(family, 0)
            nodes.append(Node(name, "observe", family, group, self.layout[group], shape, count))
        # Givens come first in their group. Now and then an observation comes before a latent, as its parent.
        ranks = {"given": 0, "latent": 1, "observe": 2}
        return sorted(nodes, key=lambda n: (n.group, ranks[n.role] - 1.5 * (n.name == "y" and self.chance(0.4))))

    def readable(self, node, others, prefix=""):
        values = [other.value(prefix) for other in others]
        values = [value for value in values if value is not None and math.prod(value.shape) < 4]
        return [value for value in values if value.kind != "gaussian" or node.family in GAUSSIAN]

    def statement(self, node):
        earlier = [other for other in self.nodes[: self.nodes.index(node)] if set(other.plates) <= set(node.plates)]
        values = self.readable(node, earlier)
        if node.states and self.chance(0.7):  # Real parents make logits, which are slow to compile.
            values = [value for value in values if value.kind != "real"]
        parents = self.links.some(values, 0.85 if node.role == "observe" else 0.65)[-3:]
        if node.plates and self.chance(0.1):
            plate = pick(self.rng, node.plates)
            parents.append(pick(self.rng, [Value(plate, "whole"), Value(plate, "state", (), LONGEST)]))
        arguments = [f'"{node.name}"']
        past = []
        if node.plates and self.chance(0.6 if node.role == "latent" else 0.2):
            beside = [other for other in self.nodes if other.plates == node.plates and other is not node]
            past = self.readable(node, self.links.some([node], 0.9) + self.links.some(beside, 0.2), "last.")[:2]
        arguments.append(self.distribution(node, self.links.some(parents) if past else parents))
        if past:
            arguments.append(f"then=lambda last: {self.distribution(node, past + parents[-2:])}")
        return f"fd.{node.role}({', '.join(arguments)})"

    def distribution(self, node, parents):
        links, family, own = self.links, node.family, node.shape
        if family in (*GAUSSIAN, "StudentT", "Laplace"):
            return links.normal(parents, own, family)
        if node.states and own and not parents and self.chance(0.5):
            return (
                f"{family}({links.probabilities([], (), node.states if family == 'Categorical' else 0)}).expand({own})"
            )
        if family in ("Categorical", "Bernoulli"):
            return f"{family}({links.probabilities(parents, own, node.states if family == 'Categorical' else 0)})"
        if family == "Binomial":
            counts = [f"2 + {value.text}" for value in parents if value.kind in ("state", "whole") and not value.shape]
            return f"Binomial({pick(self.rng, ['3', *counts])}, {links.probabilities(parents, own, 0)})"
        if family == "Multinomial":
            return f"Multinomial(4, {links.probabilities(parents, (), 3)})"
        rate = links.positive("rate", parents, own)
        return f"{family}(2.0, {rate})" if family in ("Gamma", "Beta") else f"{family}({rate})"

    def has_children(self, node):
        return any(re.search(rf'(?<!")\b{node.name}\b', text) for text in self.statements.values())

    def is_hidden_where_missing(self, node):
        return node.role == "observe" and node.states and not node.shape and self.has_children(node)

    def fits_the_judge(self, lengths):
        def sites(node):
            return math.prod(node.shape) * math.prod(lengths[plate] for plate in node.plates)

        enumerated = [node for node in self.hidden if node.states and (node.role == "latent" or self.gaps)]
        configurations = math.prod(node.states ** sites(node) for node in enumerated)
        real = sum(sites(node) for node in self.hidden if not node.states)
        return configurations <= MAX_CONFIGURATIONS and real <= MAX_REAL_SITES

    def draw_lengths(self):
        """The plates' lengths in each sample: the first as long as the judge allows, any others shorter or empty."""
        longest = {plate: 4 if plate == "time" else 3 for plate in self.plates}
        while not self.fits_the_judge(longest) and max(longest.values(), default=1) > 1:
            longest[max(longest, key=lambda plate: longest[plate] + self.rng.random())] -= 1
        least = pick(self.rng, {0: 3, 1: 2, LONGEST: 1})
        count = pick(self.rng, {0: 2, 3: 3})
        others = [{p: int(self.rng.integers(min(least, n), n + 1)) for p, n in longest.items()} for _ in range(count)]
        return longest, [tuple(lengths[plate] for plate in self.ragged) for lengths in [longest, *others]]

    def write_params(self):
        lines = []
        for name, role, shape, zeros in self.links.params:
            spread = 0.3 if max(shape, default=1) > LONGEST else 1.0
            value = ROLES[role][2].format(shape=shape, spread=spread)
            value = f"with_zeros(rng, {value})" if zeros else value
            lines.append(f"FIXED_{name} = {value}" if zeros == "constant" else f'params["{name}"] = {value}')
        return ["params = {}", *lines]

    def write_model(self, longest):
        axes = {node.name: " ".join([*node.plates, *[f"{node.name}_axis"] * len(node.shape)]) for node in self.inputs}
        labels = {node.name: ["low", "mid", "high"] for node in self.inputs if node.family == "label"}
        options = f"data={ {name: text for name, text in axes.items() if text} }"
        lines = [f"@fd.model({options}{f', categories={labels}' if labels else ''})", "def program():"]
        priors = self.chance(0.5)
        for name, role, shape, zeros in self.links.params:
            constraint, prior, _ = ROLES[role]
            arguments = [f'"{name}"', str(shape), constraint]
            if zeros == "mask":
                arguments.append(f'mask=params["{name}"] > 0')
            if priors and prior and not zeros:
                arguments.append(f"prior={prior.format(last=shape[-1:])}")
            value = f"jnp.asarray(FIXED_{name})" if zeros == "constant" else f"fd.param({', '.join(arguments)})"
            lines.append(f"    {name} = {value}")
        inside = ()
        for node in self.nodes:
            for depth, plate in enumerate(node.plates):
                if inside[: depth + 1] != node.plates[: depth + 1]:
                    size = "" if plate in self.ragged else f", size={longest[plate]}"
                    lines.append(f'{"    " * (depth + 1)}with fd.plate("{plate}"{size}) as {plate}:')
            inside, statement = node.plates, self.statements.get(node.name, f'fd.given("{node.name}")')
            lines.append(f"{'    ' * (len(inside) + 1)}{node.name} = {statement}")
        return lines

    def write_draw(self):
        lines = [f"def draw({', '.join(['rng', *self.ragged])}):", "    return {"]
        for node in self.inputs:
            shape = str((*node.plates, *node.shape)).replace("'", "")
            values = DRAWS[node.family].format(shape=shape, states=node.states)
            if self.gaps and node.role == "observe" and (node in self.hidden or not self.has_children(node)):
                values = f"with_gaps(rng, {values}, {self.gaps}{', True' if node.family == 'Multinomial' else ''})"
            lines.append(f'        "{node.name}": {values},')
        return [*lines, "    }"]

    def block(self, nodes):
        chained = any("then=" in self.statements[node.name] for node in nodes) and self.chance(0.7)
        return f"fd.{'chain' if chained else 'joint'}({', '.join(repr(node.name) for node in nodes)})"

    def write_q(self, kind):
        if kind == "automatic":
            return "None"
        blocks, rest = [], self.hidden
        if kind == "point":
            point = pick(self.rng, [node for node in rest if node.role == "latent"])
            blocks, rest = [f"fd.point({point.name!r})"], [node for node in rest if node is not point]
        places = {"exact": [1], "factorised": [0]}.get(kind, [0, 1, 1, 2])
        place = {node: pick(self.rng, places) for node in rest}
        groups = ([node for node in rest if place[node] == i] for i in (1, 2))
        return f"fd.mean_field({', '.join(blocks + [self.block(group) for group in groups if group])})"

    def size(self):
        """Roughly in proportion to the time that compiling takes."""
        total = 0
        for node in (node for node in self.nodes if node.role != "given"):
            text = self.statements[node.name]
            is_latent = node.role == "latent"
            each = math.prod(node.shape) if is_latent and node.states else 2 if is_latent and not node.states else 1
            total += each * (1 + ("then=" in text)) * (1 + len(node.plates) / 2) + text.count("Multivariate")
            total += text.count("slope")
        return total * (1 if self.kind in ("automatic", "exact") else 1.5)

    def source(self):
        longest, lengths = self.lengths
        kinds = [self.kind] if self.kind in ("automatic", "factorised") else [self.kind, "blocks", "automatic"]
        parts = [
            [f"# Seed {self.seed}", HEADER, f"rng = np.random.default_rng({self.seed})", *self.write_params()],
            self.write_model(longest),
            self.write_draw(),
            [
                "model = program()",
                f"X = [draw(rng, *lengths) for lengths in {lengths}]",
                f"qs = [{', '.join(map(self.write_q, kinds))}]  # The first that is not refused is used.",
            ],
        ]
        return "\n\n\n".join("\n".join(lines) for lines in parts) + "\n"


def random_program(seed, size=USUAL_SIZE):
    """The source of one program. Those above `size` compile slowly, so the larger, the less often they are kept."""
    rng, lot = np.random.default_rng(seed), np.random.default_rng([seed, 2])
    while True:
        writer = _Writer(seed, rng)
        if lot.random() < (size / writer.size()) ** 3:
            return writer.source()
