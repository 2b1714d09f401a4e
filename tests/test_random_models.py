"""Random programs against the judge, and the fuzzer's checks against planted faults. See also `tests/fuzz.py`."""

import re

import engine_q
import fuzz
import numpy as np
import pytest
from numpyro.distributions import Categorical, Normal, constraints
from random_programs import DRAWS, EMISSIONS, random_program
from stepping import raise_step

import fedecomp as fd

# What users write, as patterns in a program's source.
FEATURES = {
    "a vector of latents that selects": r'(?s)"(\w)", Categorical\(probs=\w+\)\.expand.*Normal\(mean\d+\[\1\]',
    "one table for two latents": r'(?s)fd\.latent\("\w", Categorical\(probs=(table\d+)\b.*fd\.latent\(.*\b\1\b',
    "plates that cross": r'(?s)\n    with fd\.plate\("time".*\n        with fd\.plate\("time"',
    "plates side by side": r'(?s)\n    with fd\.plate\("time".*\n    with fd\.plate\("unit"[^\n]*\n        \w =',
    "arithmetic on states": r"\[[abc] [-+*] [abc]",
    "where": r"jnp\.where\([abc] ",
    "cond": r"lax\.cond",
    "a mask": "mask=",
    "constant zeros": "FIXED_",
    "masked logits": "-jnp.inf",
    "an empty plate beside a scalar": r"(?s)\n    y = fd\.observe.*lengths in .*\(0,\)",
    "missing values": r"with_gaps\(",
    "an observed parent": r"last\.x",
    "a Gaussian chain": r'fd\.latent\("\w", Normal.*then=',
    "many channels": r"7\d,?\)\)",
    "a wide covariance": r"\(9, 9\)",
    "the automatic Q": r"qs = \[None",
    "a factorised Q": r"qs = \[fd\.mean_field\(\)",
    "two blocks": r"qs = \[fd\.mean_field\(fd\.\w+\([^)]*\), fd\.(joint|chain)",
    "a point": r"fd\.point",
    **{family: rf'fd\.observe\("\w", {family}\(' for family in EMISSIONS},
    **{kind: '"g": ' + re.escape(DRAWS[kind].partition("{")[0]) for kind in ("bool", "integer", "label", "whole real")},
}


@fd.model
def mixture():
    weights, mean = fd.param("weights", (2,), constraints.simplex), fd.param("mean", (2,))
    fd.observe("x", Normal(mean[fd.latent("z", Categorical(weights))], 1.0))


def check_mixture():
    params = {"weights": np.array([0.4, 0.6]), "mean": np.array([-1.0, 1.0])}
    return fuzz.check(mixture(), params, [{"x": x} for x in (-2.0, 0.3, 1.5)], [fd.mean_field()])


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_agrees_with_the_judge(seed):
    print(fuzz.script(seed))
    fuzz.check_seed(seed)


@pytest.mark.parametrize("seed", [2, 4, 14])
def test_hostile_data_gives_finite_fits(seed):
    print(fuzz.script(seed))
    fuzz.check_seed(seed, hostile=len(fuzz.HOSTILE))


def test_a_thousand_programs_reach_what_users_write():
    sources = [random_program(seed) for seed in range(1000)]
    counts = {name: sum(bool(re.search(pattern, text)) for text in sources) for name, pattern in FEATURES.items()}
    assert {name: count for name, count in counts.items() if count < 3} == {}


def test_a_sound_program_passes():
    assert check_mixture() == "exact"


def test_a_wrong_free_energy_is_caught(monkeypatch):
    ask = engine_q.ask

    def slightly_off(bounds, data, reader, receive, *args, **options):
        ask(bounds, data, reader, lambda i, rows, energy, x: receive(i, rows, energy + 1e-6, x), *args, **options)

    monkeypatch.setattr(engine_q, "ask", slightly_off)
    with pytest.raises(AssertionError, match="F is not"):
        check_mixture()


@pytest.mark.parametrize("rise", [1e-6, 1.0])
def test_a_rise_of_the_objective_is_caught(monkeypatch, rise):
    raise_step(monkeypatch, 3, rise)
    with pytest.raises(AssertionError, match=r"warns|rose"):
        check_mixture()
