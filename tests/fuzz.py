"""Fit random models to hostile but valid data, and report crashes, NaN and rising histories.

Usage: python tests/fuzz.py --models 1000 --start 0 --kinds 8
"""

import argparse
import sys
import traceback

import jax
import numpy as np
from checks import assert_sums_to, fit
from random_models import draw_data, draw_network, draw_q, exact_q, random_model

LENGTHS = (1, 6, 2, 8, 1, 5, 8, 3)
# Each takes the values of a Gaussian input and a number for each channel, between -1 and 1.
HOSTILE = {
    "plain": lambda x, knob: x,
    "constant": lambda x, knob: 0 * x + knob,
    "zeros": lambda x, knob: 0 * x,
    "three values": lambda x, knob: np.clip(np.round(x), -1, 1),
    "collinear": lambda x, knob: x[..., :1] * knob + 0 * x,
    "far from zero": lambda x, knob: x + 1e9 * knob,
    "odd units": lambda x, knob: x * 10 ** (8 * knob),
    "outliers": lambda x, knob: np.where(x > 1.5, 1e6, x),
}


def hostile_data(network, rng, kind):
    """Training and new data of one hostile kind. Discrete inputs are often constant, and Poisson counts huge."""
    X = draw_data(network, rng, 2 * LENGTHS, missing=rng.choice([0.1, 0.5]))
    for node in network:
        knob = rng.uniform(-1, 1, node.size)
        factor = rng.choice([0, 1, 1000 if node.kind == "poisson" else 1])
        for sample in X:
            if not node.hidden:
                values = sample[node.name]
                sample[node.name] = HOSTILE[kind](values, knob) if node.gaussian else values * factor
    return X[: len(LENGTHS)], X[len(LENGTHS) :]


def failures(seed, kinds=None):
    """Fit one random model, under one random Q, to all hostile kinds of data or to that many. Return the faults."""
    network, rng = draw_network(seed), np.random.default_rng(seed)
    q = [None, exact_q(network), draw_q(network, rng)][rng.integers(3)]
    model = random_model(network) if q is None else random_model(network).with_q(q)
    found = []
    for start, kind in enumerate(HOSTILE if kinds is None else np.roll(list(HOSTILE), -seed)[:kinds]):
        X, unseen = hostile_data(network, rng, kind)
        try:
            fitted = fit(model, X, max_iter=25, tol=0, random_state=start)
            assert_sums_to(fitted.decompose(unseen, "state"), fitted.free_energy(unseen))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            found.append(f"seed {seed}, {kind}: {type(error).__name__} in {place.name}: {str(error)[:200]}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000, help="how many random models to try")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--kinds", type=int, help="kinds of data for each model, taken in turn; by default all")
    options = parser.parse_args()
    failed = 0
    for seed in range(options.start, options.start + options.models):
        found = failures(seed, options.kinds)
        failed += bool(found)
        print(*found or [f"seed {seed}: ok"], sep="\n", flush=True)
        jax.clear_caches()  # No two models share compiled code, which would otherwise fill the memory.
    print(f"{failed} of {options.models} models failed, each on {options.kinds or len(HOSTILE)} data sets")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
