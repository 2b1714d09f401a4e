"""The default fit of seeded problems with known truth, in nats. F is the sum of `free_energy` over the training data.

"Short" is its F less that of the better of the true parameters and a default fit started at them. "Left" is what 100
more plain EM steps gain. "Lead" is the F of a peer's default fit less ours. fedecomp computes both from the parameters.
Times are of fits that are already compiled.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import fedecomp as fd
from benchmarks.harness import Number, Row, Settings, duration, figure, number, timed
from benchmarks.problems import PROBLEMS
from benchmarks.problems.draws import Draw, Params, Problem

PROBLEMS_EACH = 2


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


def _lead(problem: Problem, ours: Params, theirs: Params) -> float:
    model = problem.model.with_q(fd.mean_field()) if problem.q == "posterior" else problem.model
    return _free_energy(model.with_params(theirs), problem.X) - _free_energy(model.with_params(ours), problem.X)


def _beside_peer(problem: Problem, fit: Any, first: bool) -> Row:
    """A peer's first fit is not timed, since it imports the library."""
    name, their_fit = problem.peer
    try:
        if first:
            their_fit()
        seconds, theirs = timed(their_fit)
        return {"Peer": name, "Lead": number(_lead(problem, fit.params, theirs)), "Peer's time": duration(seconds)}
    except ImportError:
        return {"Peer": f"{name}: not installed"}
    except (ValueError, ArithmeticError, RuntimeError) as error:
        return {"Peer": f"{name}: no usable fit ({type(error).__name__})"}


def _judge(problem: Problem, seed: int, settings: Settings) -> Row:
    default_fit = partial(problem.model.fit, problem.X, random_state=seed, progress=False)
    seconds, fit = timed(default_fit)
    cells = {"Short": number(_shortfall(problem, fit, seed)), "Stop": fit.stop_reason, "Steps": str(fit.n_iter)}
    if fit.converged:
        cells["Left"] = number(_gain_left(problem, fit, seed))
    if problem.peer and settings.peers != "none":
        seconds, _ = timed(default_fit)
        cells |= {"Time": duration(seconds), **_beside_peer(problem, fit, first=seed == 0)}
    return cells


def _conditions(draw: Draw) -> str:
    named = [name if value is True else f"{name} {value:g}" for name, value in draw.used.items() if value]
    return ", ".join(sorted(named))


def run(name: str, settings: Settings) -> Iterator[Row]:
    """One row for each of a declaration's problems. A fit that raises an error of fedecomp's is a miss."""
    for seed in range(settings.seeds or PROBLEMS_EACH):
        draw = Draw(name, settings.half, seed)
        problem = PROBLEMS[name](draw)
        row = {"Problem": f"{name} {seed}", "Conditions": _conditions(draw)}
        row |= dict.fromkeys(("Short", "Stop", "Steps", "Left", "Time", "Peer", "Lead", "Peer's time"), "")
        try:
            yield row | _judge(problem, seed, settings)
        except fd.NumericalError:
            yield row | {"Short": number(float("inf")), "Stop": "NumericalError"}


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
        ours, theirs = (median(row[column].seconds for row in group) for column in ("Time", "Peer's time"))
        yield {
            "Declaration": name,
            "fedecomp": duration(ours),
            "Peer": f"{peer} {duration(theirs)}",
            "Ratio": figure(theirs / ours),
            "Our lead on each problem, in nats": ", ".join(row["Lead"] for row in group),
        }


def summarise(rows: Sequence[Row]) -> Iterator[Row]:
    """The shares of good fits with every miss, and the median times beside the peers'."""
    endless = float("inf")
    yield _share("Is within 1 nat of the truth or a start at it", rows, "Short", -endless, 1)
    yield _share("Has under 1 nat left, where it says `converged`", rows, "Left", -endless, 1)
    yield _share("Is as good as the peer's, to 0.1 nat", rows, "Lead", -0.1, endless)
    yield _share("Is as good as the peer's, to 1 nat", rows, "Lead", -1, endless)
    yield from _by_peer(rows)


CASES = {name: partial(run, name) for name in PROBLEMS}
