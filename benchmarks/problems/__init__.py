"""Seeded problems with known truth. `PROBLEMS` maps a declaration's name to a function from a `Draw` to a `Problem`."""

from benchmarks.problems import chains, continuous, mixtures, shipped, shipped_sequences

PROBLEMS = shipped.PROBLEMS | shipped_sequences.PROBLEMS | mixtures.PROBLEMS | chains.PROBLEMS | continuous.PROBLEMS
