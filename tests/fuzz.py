"""Check random programs against the judge, and print those that fail as source.

python tests/fuzz.py --models 1000 --start 0
python tests/fuzz.py --models 100 --hostile 8    # Also fit each to that many kinds of hostile data.
python tests/fuzz.py --show 17 > failing.py      # Then edit it, and run it with tests/ on the path.
"""

import argparse
import collections
import inspect
import sys
import time
import traceback
import warnings

import engine_q
import numpy as np
from checks import assert_sums_to
from judge import Judge
from random_links import pick
from random_programs import USUAL_SIZE, random_program
from sklearn.exceptions import ConvergenceWarning

import fedecomp as fd

TOLERANCE = 1e-8
STEPS = 4
HOSTILE_LENGTHS = (1, 6, 2, 8, 1, 5, 8, 3)
# Each takes the values of a real input and a number for each channel, between -1 and 1.
HOSTILE = {
    "plain": lambda x, knob: x,
    "constant": lambda x, knob: 0 * x + knob,
    "zeros": lambda x, knob: 0 * x,
    "three values": lambda x, knob: np.clip(np.round(x), -1, 1),
    "collinear": lambda x, knob: x[..., :1] * knob + 0 * x if np.ndim(knob) else x,
    "far from zero": lambda x, knob: x + 1e9 * knob,
    "odd units": lambda x, knob: x * 10 ** (8 * knob),
    "outliers": lambda x, knob: np.where(x > 1.5, 1e6, x),
}


def assert_close(actual, expected, what):
    assert np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE), f"{what}: {actual} against {expected}"


def assert_at_least(actual, least, what):
    assert np.all(actual >= least - TOLERANCE * (1 + np.abs(least))), f"{what}: {actual} against {least}"


def honest_fit(model, X, steps, **options):
    """Take all the steps, none of which may raise the objective, be undone, or end the fit."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = model.fit(X, max_iter=steps, tol=0, **options)
    complaints = [str(w.message) for w in caught if issubclass(w.category, RuntimeWarning)]
    assert not complaints, f"the fit warns: {complaints}"
    history = fitted.history
    reason = getattr(fitted, "stop_reason", "max_iter")  # Version 0.1.0 gives none.
    assert (len(history), reason) == (steps, "max_iter"), f"the fit stopped with {reason!r} after {history}"
    assert np.isfinite(history).all(), f"the objective is not finite: {history}"
    assert_at_least(history[:-1], history[1:], "the objective rose")
    return fitted


def may_be_refused(judge, q):
    """Whether the manual may refuse a block of Q: one with real latents, or with plates that do not nest in order."""
    for block in q.blocks if q is not None else ():
        variables = [judge.variables[name] for name in block.names]
        deepest = max((variable.plates for variable in variables), key=len)
        plain = all(v.states and v.plates == deepest[: len(v.plates)] for v in variables)
        if block.kind != "point" and not plain:
            return True
    return False


def first_accepted(judge, model, qs, X):
    for q in qs:
        try:
            model.with_q(q).explain(X)
        except (fd.DeclarationError, fd.LimitError):
            if not may_be_refused(judge, q):
                raise
        else:
            return model.with_q(q)
    raise AssertionError("every Q was refused")


def is_one_block(judge, q):
    """Whether no factor joins hidden variables of different blocks, each of which is exact."""
    blocks = [set(block.names) for block in q.blocks if block.kind in ("joint", "chain")]
    hidden = {name for name, variable in judge.variables.items() if variable.role == "latent"}
    hidden |= {name for block in q.blocks for name in block.names}
    hidden |= {
        name for name, v in judge.variables.items() if v.role == "observed" and v.states and judge.has_children(name)
    }
    scopes = ({name for _, name in keys} & hidden for keys in judge.reads.values())
    return all(any(scope <= block for block in blocks) for scope in scopes if scope)


def check_q(judge, fitted, X, granularity, evidence):
    """Read Q, and hold F against the judge's F of that Q. Returns F, and whether the engine takes Q to be exact."""
    readings = engine_q.read(fitted, X, granularity)
    for sample, reading, least in zip(X, readings, evidence, strict=True):
        joint = judge.joint(fitted.params, judge.cut(sample, reading.lengths), reading.q.points)
        assert_close(reading.free_energy, joint.free_energy(reading.q), "F is not the judge's F of that Q")
        assert_close(reading.terms.sum(), reading.free_energy, "the terms do not sum to F")
        if not reading.q.points:
            assert_close(joint.evidence(), least, "cutting off the padding changes -log p")
            assert_at_least(reading.free_energy, least, "F is below -log p")
    return np.array([reading.free_energy for reading in readings]), readings[0].is_exact


def check_inference(judge, fitted, X, evidence, rng):
    """Returns the kind of Q: "exact", "bound" or "point".

    Each way to ask for results is compiled anew, so programs take turns at them. An exact Q need not be read.
    """
    q, granularity = engine_q.chosen_q(fitted, X), pick(rng, {"factor": 2, "state": 2, "configuration": 1})
    exact = is_one_block(judge, q)
    unread = exact and rng.random() < 0.7
    if unread:
        energy = engine_q.free_energy_beside_terms(fitted, X, granularity)
    else:
        energy, claimed = check_q(judge, fitted, X, granularity, evidence)
        exact = exact or claimed
    if exact:
        assert_close(energy, evidence, "an exact Q's F is not -log p")
    has_empty_plate = any(np.size(values) == 0 for sample in X for values in sample.values())
    if rng.random() < 0.1 or unread or has_empty_plate:
        assert_close(fitted.decompose(X, granularity).values.sum(1), energy, "decompose does not sum to F")
    if rng.random() < 0.05:
        assert_close(fitted.free_energy(X), energy, "free_energy is not F")
    return "exact" if exact else "point" if any(block.kind == "point" for block in q.blocks) else "bound"


def possible_samples(judge, params, X, draw, rng):
    """The samples that no zero rules out. If there are none, others are drawn, ever shorter."""
    longest = X[0]
    for limit in [3] * 5 + [2] * 10 + [1] * 100:
        if possible := [sample for sample in X if judge.joint(params, sample).evidence() < np.inf]:
            return possible
        plates = list(inspect.signature(draw).parameters)[1:]
        X = [draw(rng, *(min(limit, judge.length(plate, longest)) for plate in plates)) for _ in range(2)]
    raise AssertionError("no sample has any probability")


def check(model, params, X, qs, draw=None, seed=0):
    """Check one program, and return the kind of its Q. The seed chooses among the ways to ask for results."""
    judge, rng = Judge(model, X), np.random.default_rng([seed, 1])
    judge.samples = X = possible_samples(judge, params, X, draw, rng)
    model, before = first_accepted(judge, model, qs, X), judge.evidence(params)
    # Gradient steps take the longest to compile, so most programs hold those parameters.
    slow = [variable.name for variable in model.explain(X).variables if "quasi-Newton" in variable.update]
    fixed = slow if rng.random() < 0.7 else []
    fitted = honest_fit(model, X, STEPS, init=params, fixed=fixed, random_state=0)
    after = judge.evidence(fitted.params)
    if rng.random() < 0.15:
        kind = check_inference(judge, model.with_params(params), X, before, rng)
    else:
        kind = check_inference(judge, fitted, X, after, rng)
    if kind != "point" and judge.log_prior(params, fixed) is not None:
        start, end = before.sum() - judge.log_prior(params, fixed), after.sum() - judge.log_prior(fitted.params, fixed)
        assert_at_least(fitted.history[-1], end, "the objective is below the judge's")
        if kind == "exact":
            assert_close(fitted.history[-1], end, "the objective is not the judge's")
            assert_at_least(start, fitted.history[0], "the first step raised the objective")
    return kind


def check_hostile(model, draw, X, qs, kind, seed):
    """Fit from the library's own start to valid data of one hostile kind, and decompose more of it."""
    rng, judge = np.random.default_rng(seed), Judge(model, X)
    plates = len(inspect.signature(draw).parameters) - 1
    X = [draw(rng, *(length, *rng.integers(1, 4, 1))[:plates]) for length in 2 * HOSTILE_LENGTHS]
    for name, variable in judge.variables.items():
        if variable.role == "observed" and variable.family in ("Normal", "MultivariateNormal"):
            knob = rng.uniform(-1, 1, variable.shape)
            X = [sample | {name: HOSTILE[kind](sample[name], knob)} for sample in X]
        elif variable.role == "observed" and (variable.states or variable.family == "Poisson"):
            factor = rng.choice([0, 1, 1000 if variable.family == "Poisson" else 1])
            X = [sample | {name: sample[name] * factor} for sample in X]
    seen, unseen = X[: len(HOSTILE_LENGTHS)], X[len(HOSTILE_LENGTHS) :]
    fitted = honest_fit(first_accepted(judge, model, qs, seen), seen, 25, random_state=seed)
    assert_sums_to(fitted.decompose(unseen, "state"), fitted.free_energy(unseen))


def script(seed, size=USUAL_SIZE):
    """A program with the call that checks it."""
    call = f"print(check(model, params, X, qs, draw, seed={seed}))"
    return f"{random_program(seed, size)}\nfrom fuzz import check\n\n{call}\n"


def check_seed(seed, hostile=0, size=USUAL_SIZE):
    """Check the program of one seed, also on that many kinds of hostile data. Returns the kind of its Q."""
    program = {"__name__": f"seed{seed}"}
    exec(compile(random_program(seed, size), f"seed {seed}", "exec"), program)
    kind = check(*(program[name] for name in ("model", "params", "X", "qs", "draw")), seed)
    for name in np.roll(list(HOSTILE), -seed)[:hostile]:
        try:
            check_hostile(*(program[key] for key in ("model", "draw", "X", "qs")), name, seed)
        except Exception as error:
            error.add_note(f"On the hostile data {str(name)!r}.")
            raise
    return kind


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=1000, help="how many programs to try")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
    parser.add_argument("--hostile", type=int, default=0, help="kinds of hostile data for each program, up to 8")
    parser.add_argument(
        "--size", type=float, default=USUAL_SIZE, help="with 50, programs are larger and take twice as long"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="only print this program")
    options = parser.parse_args()
    if options.show is not None:
        print(script(options.show, options.size))
        return 0
    seeds = options.seeds or range(options.start, options.start + options.models)
    kinds, failed, begin = collections.Counter(), [], time.process_time()
    for seed in seeds:
        started = time.process_time()
        try:
            kinds[kind := check_seed(seed, options.hostile, options.size)] += 1
            print(f"seed {seed}: ok, {kind}, {time.process_time() - started:.1f} s", flush=True)
        except Exception as error:
            failed.append(seed)
            calls = " > ".join(frame.name for frame in traceback.extract_tb(error.__traceback__)[2:][-6:])
            print(
                f"seed {seed}: FAILED, {type(error).__name__}: {str(error)[:400]} (in {calls})",
                *getattr(error, "__notes__", ()),
            )
            print(script(seed, options.size), flush=True)
    mean = (time.process_time() - begin) / len(seeds)
    print(f"{len(failed)} of {len(seeds)} programs failed: {failed}. Passed: {dict(kinds)}. {mean:.1f} s of CPU each.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
