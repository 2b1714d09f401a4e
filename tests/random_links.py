"""Random arguments of distributions, as source text: tables, indices, branches and regressions."""

import math
from typing import NamedTuple

# The length of a table that a plate's index selects from, which no plate exceeds.
LONGEST = 8


class Value(NamedTuple):
    """Something that an argument may read.

    Attributes:
        kind: "state" (from 0 to `states`, exclusive), "flag" (a boolean), "whole", "real", "nonzero" (a real that holds
            whole numbers other than 0) or "gaussian" (a latent).
        shape: () or the length of a vector.
    """

    text: str
    kind: str
    shape: tuple[int, ...] = ()
    states: int = 0


class Param(NamedTuple):
    name: str
    role: str
    shape: tuple[int, ...]
    zeros: str = ""  # Where a table with zeros gets them: "mask", "values" or, if it is not learned, "constant".


def pick(rng, options):
    """One of a list, or one key of a dict of weights."""
    weights = [options[key] if isinstance(options, dict) else 1 for key in options]
    return list(options)[rng.choice(len(weights), p=[weight / sum(weights) for weight in weights])]


class Links:
    """Writes the arguments of one program, and collects the parameters that they read."""

    def __init__(self, rng):
        self.rng, self.params = rng, []
        self.share = pick(rng, [0.2, 0.8])  # How often a table that fits is read again.
        self.zeros = pick(rng, {0: 3, 0.6: 1})  # How often a table of probabilities has zeros.
        self.intricate = pick(rng, {0: 5, 0.15: 2, 0.5: 1})  # How often an argument is more than a selection.

    def chance(self, probability):
        return self.rng.random() < probability

    def param(self, role, shape):
        fitting = [param for param in self.params if (param.role, param.shape) == (role, shape)]
        if fitting and self.chance(self.share):
            return pick(self.rng, fitting).name
        sparse = role == "table" and self.chance(self.zeros)
        zeros = pick(self.rng, ["mask", "values", "constant"]) if sparse else ""
        self.params.append(Param(f"{role}{len(self.params)}", role, shape, zeros))
        return self.params[-1].name

    def index(self, value):
        """One discrete value as a scalar index."""
        text, kind, shape, states = value
        if kind == "flag":
            return Value(pick(self.rng, [f"jnp.where({text}, 1, 0)", f"{text}.astype(int)"]), "state", (), 2)
        if kind == "whole":
            return Value(pick(self.rng, [f"{text} % 2", f"jnp.minimum({text}, 1)"]), "state", (), 2)
        if shape:
            options = [(f"{text}[{self.rng.integers(shape[0])}]", states), (f"{text}.max()", states)]
            text, states = pick(self.rng, [*options, (f"{text}.sum()", shape[0] * (states - 1) + 1)])
        elif self.chance(0.1):
            text = pick(self.rng, [f"{states - 1} - {text}", f"({text} + 1) % {states}", f"{text} // 2"])
        return Value(text, "state", (), states)

    def combined(self, first, second):
        """Arithmetic on two indices."""
        a, b = (text if text.replace(".", "").isidentifier() else f"({text})" for text in (first.text, second.text))
        m, n = first.states, second.states
        text, states = pick(
            self.rng,
            [
                (f"{a} + {b}", m + n - 1),
                (f"({a} + {b}) % {m}", m),
                (f"{a} * {b}", (m - 1) * (n - 1) + 1),
                (f"{a} * {n} + {b}", m * n),
                (f"{a} - {b} + {n - 1}", m + n - 1),
                (f"jnp.abs({a} - {b})", max(m, n)),
                (f"jnp.maximum({a}, {b})", max(m, n)),
                (f"jnp.clip({a} - {b}, 0, 1)", 2),
                (f"({a} == {b}).astype(int)", 2),
                (f"({a} + {b}).astype(bool).astype(int)", 2),
                (f"jnp.where({a} > 0, {b}, 0)", n),
            ],
        )
        return Value(text, "state", (), states)

    def selection(self, role, discrete, own):
        """A parameter indexed by discrete values. A vector of states may select the entries of a vector."""
        event = {"table": 1, "covariance": 2}.get(role, 0)
        batch = own[: len(own) - event]
        vectors = [value for value in discrete if value.shape and value.shape == batch and self.chance(0.8)]
        indices = [self.index(value) for value in discrete if value not in vectors]
        while len(indices) > 1 and (len(indices) > 2 or self.chance(0.3)):
            indices.append(self.combined(indices.pop(), indices.pop()))
        indices += vectors
        shape = (*(index.states for index in indices), *(own[len(batch) :] if vectors else own))
        name = self.param(role, shape)
        return f"{name}[{', '.join(index.text for index in indices)}]" if indices else name

    def condition(self, value):
        if value.kind == "flag":
            return value.text
        return f"{value.text}{'[0]' if value.shape else ''} {pick(self.rng, ['== 0', '> 0', '!= 1'])}"

    def table(self, role, discrete, own):
        """A selection, or a branch between two."""
        if not discrete or not self.chance(self.intricate):
            return self.selection(role, discrete, own)
        test, rest = self.condition(discrete[0]), discrete[1:]
        yes, no = self.selection(role, rest, own), self.selection(role, self.some(rest), own)
        return pick(self.rng, [f"jnp.where({test}, {yes}, {no})", f"lax.cond({test}, lambda: {yes}, lambda: {no})"])

    def some(self, values, probability=0.5):
        return [value for value in values if self.chance(probability)]

    def regression(self, value, discrete, own):
        """Affine in one value."""
        if value.shape and value.shape == own and self.chance(0.5):
            return f"{self.selection('slope', discrete, ())} * {value.text}"
        if value.kind == "gaussian" and not value.shape and self.chance(0.3):
            return value.text
        if value.kind == "real" and self.chance(0.2):
            value = value._replace(text=pick(self.rng, ["jnp.sin({})", "jnp.sqrt({}**2)"]).format(value.text))
        if value.kind == "nonzero":
            value = value._replace(text=pick(self.rng, ["{}", "{} ** -2", "({} / 2)"]).format(value.text))
        slope = self.selection("slope", discrete, own + value.shape)
        return f"{slope} {'@' if value.shape else '*'} {value.text}"

    def mean(self, parents, own):
        discrete, real = _split(parents)
        counted = [value for value in discrete if value.kind != "flag" and self.chance(0.1)]
        discrete = [value for value in discrete if value not in counted]
        if len(discrete) > 1 and self.chance(0.4):
            parts = [self.table("mean", [value], own) for value in discrete]
        else:
            parts = [self.table("mean", discrete, own)]
        parts += [self.regression(value, self.some(discrete, 0.3), own) for value in real + counted]
        return " + ".join(parts)

    def positive(self, role, parents, own):
        discrete, real = _split(parents)
        if len(discrete) > 1 and self.chance(0.2):
            parts = [self.table(role, [value], own) for value in discrete]
        else:
            parts = [self.table(role, discrete, own)]
        return " * ".join(parts + [f"(1 + jnp.sum({value.text}**2) / 4)" for value in real])

    def probabilities(self, parents, own, states):
        """The arguments of a Categorical, or with no `states` of a Bernoulli."""
        discrete, real = _split(parents)
        own = (*own, states) if states else own
        if real or self.chance(self.intricate / 4):
            logits = self.mean(parents, own)
            if states > 2 and self.chance(self.zeros):
                logits = f"jnp.where(np.arange({states}) == 1, -jnp.inf, {logits})"
            return f"logits={logits}"
        return f"probs={self.table('table' if states else 'chance', discrete, own)}"

    def normal(self, parents, own, family="Normal"):
        spreads = self.some([value for value in parents if value.kind != "gaussian"], 0.3)
        mean = self.mean(parents, own)
        if family == "MultivariateNormal":
            matrix = pick(self.rng, {"covariance_matrix": 3, "precision_matrix": 1})
            return f"{family}({mean}, {matrix}={self.table('covariance', _split(spreads)[0], own * 2)})"
        form = pick(self.rng, {"constant": 2, "scale": 3, "precision": 1})
        if form == "constant":
            scale = pick(self.rng, ["0.5", "1.0"]) if math.prod(own) < 9 else "2.0"
        else:
            scale = self.positive(form, spreads, pick(self.rng, [own, ()]))
            scale = scale if form == "scale" else f"({scale}) ** -0.5"
        return f"{family}({'4.0, ' if family == 'StudentT' else ''}{mean}, {scale})"


def _split(values):
    discrete = [value for value in values if value.kind in ("state", "flag", "whole")]
    return discrete, [value for value in values if value not in discrete]
