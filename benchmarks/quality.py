"""The default fit of seeded problems with known truth, in nats. F is the sum of `free_energy` over the training data.

"Short" is its F less that of the better of the true parameters and a default fit started at them. "Left" is what 100
more plain EM steps gain. "Lead" is the F of a peer's default fit less ours. fedecomp computes both from the parameters.
Times are of fits that are already compiled.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from statistics import median
from typing import Any

import fedecomp as fd
from benchmarks.harness import Number, Row, Settings, duration, number, ratio, timed
from benchmarks.problems import PROBLEMS
from benchmarks.problems.draws import Draw, Params, Problem

PROBLEMS_EACH = 2
KEEPS_CACHE = True


def _free_energy(fit: Any, X: Any) -> float:
    return float(fit.free_energy(X).sum())


def _shortfall(problem: Problem, fit: Any, seed: int) -> float:
    """Under `fd.posterior`, F lacks the parameters' own terms and the truth is no posterior, so objectives compare."""
    from_truth = problem.model.fit(problem.X, init=problem.truth, random_state=seed, progress=False)
    if problem.q == "posterior":
        return fit.history[-1] - from_truth.history[-1]
    references = problem.model.with_params(problem.truth), from_truth
    return _free_energy(fit, problem.X) - min(_free_energy(reference, problem.X) for reference in references)


def _gain_left(problem: Problem, fit: Any, seed: int) -> float:
    """Unless Q is exact, `free_energy` may find other local optima than the fit's, so objectives compare."""
    further = problem.model.fit(problem.X, init=fit.params, tol=0, max_iter=100, random_state=seed, progress=False)
    if problem.q == "exact":
        return _free_energy(fit, problem.X) - _free_energy(further, problem.X)
    return fit.history[-1] - further.history[-1]


def log_likelihood(problem: Problem, params: Params) -> float:
    """Of any library's parameters, by one formula. Under a factorised Q it is a lower bound."""
    model = problem.model.with_q(fd.mean_field()) if problem.q == "posterior" else problem.model
    return -_free_energy(model.with_params(params), problem.X)


def _beside_peers(label: str, problem: Problem, seed: int) -> Iterator[Row]:
    """A peer's first fit imports the library, so it is timed again."""
    our_seconds, fit = timed(problem.model.fit, problem.X, random_state=seed, progress=False)
    ours = log_likelihood(problem, fit.params)
    for name, their_fit in problem.peers.items():
        try:
            seconds, params = timed(their_fit)
            if seed == 0:
                seconds, _ = timed(their_fit)
            lead = number(ours - log_likelihood(problem, params))
        except (ImportError, ValueError, ArithmeticError, RuntimeError) as error:
            yield {"Problem": label, "Peer without a usable fit": name, "Reason": type(error).__name__}
            continue
        times = {"Our time": duration(our_seconds), "Its time": duration(seconds)}
        yield {"Problem": label, "Peer": name, "Lead": lead, **times}


def _judge(problem: Problem, seed: int) -> Row:
    fit = problem.model.fit(problem.X, random_state=seed, progress=False)
    return {
        "Short": number(_shortfall(problem, fit, seed)),
        "Stop": fit.stop_reason,
        "Steps": str(fit.n_iter),
        "Left": number(_gain_left(problem, fit, seed)) if fit.converged else "",
    }


def _conditions(draw: Draw) -> str:
    named = [name if value is True else f"{name} {value:g}" for name, value in draw.used.items() if value]
    return ", ".join(sorted(named))


def run(name: str, settings: Settings) -> Iterator[Row]:
    """A row for each of a declaration's problems, and one for each peer. A fit that is not finite is a miss."""
    for seed in range(settings.seeds or PROBLEMS_EACH):
        draw = Draw(name, settings.half, seed)
        problem, label = PROBLEMS[name](draw), f"{name} {seed}"
        row = {"Problem": label, "Conditions": _conditions(draw)}
        try:
            yield row | _judge(problem, seed)
        except fd.NumericalError:
            yield row | {"Short": number(inf), "Stop": "NumericalError", "Steps": "", "Left": ""}
            continue
        if problem.peers and settings.peers != "none":
            yield from _beside_peers(label, problem, seed)


def _share(measure: str, rows: Sequence[Row], column: str, lowest: float, highest: float) -> Row:
    """How many of the rows that have a number in the column have it in that range."""
    judged = [row for row in rows if isinstance(row.get(column), Number)]
    misses = [row for row in judged if not lowest <= row[column].value <= highest]
    good = len(judged) - len(misses)
    return {
        "The default fit": measure,
        "Problems": f"{good} of {len(judged)}",
        "Share": f"{good / len(judged):.1%}" if judged else "",
        "Misses, in nats": ", ".join(f"{row['Problem']} ({row[column]})" for row in misses),
    }


def _by_peer(rows: Sequence[Row]) -> Iterator[Row]:
    """Time against quality, for each declaration that has a peer."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row.get("Lead"):
            groups.setdefault((row["Problem"].split()[0], row["Peer"]), []).append(row)
    for (name, peer), group in groups.items():
        ours, theirs = (median(row[column].seconds for row in group) for column in ("Our time", "Its time"))
        yield {
            "Declaration": name,
            "fedecomp": duration(ours),
            "Peer": f"{peer} {duration(theirs)}",
            "Ratio": ratio(theirs, ours),
            "Our lead on each problem, in nats": ", ".join(row["Lead"] for row in group),
        }


def summarise(rows: Sequence[Row]) -> Iterator[Row]:
    """The shares of good fits with every miss, and the median times beside the peers'."""
    by_lead = sorted((row for row in rows if "Lead" in row), key=lambda row: -row["Lead"].value)
    best_peers = list({row["Problem"]: row for row in by_lead}.values())
    yield _share("Is within 1 nat of the truth or a start at it", rows, "Short", -inf, 1)
    yield _share("Has under 1 nat left, where it says `converged`", rows, "Left", -inf, 1)
    yield _share("Is as good as the best peer's, to 0.1 nat", best_peers, "Lead", -0.1, inf)
    yield _share("Is as good as the best peer's, to 1 nat", best_peers, "Lead", -1, inf)
    yield from _by_peer(rows)


CASES = {name: partial(run, name) for name in PROBLEMS}
