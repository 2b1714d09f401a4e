"""Every way in which a contraction is lowered, on both sides of its size thresholds, against NumPy's einsum."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedecomp.settings import engine_settings
from fedecomp.tensors import First, Index, Ones, Tensor, contract

DIMS = {"a": "#a", "b": "#b", "y": "y", "z": "z", "t": "@t", "n": "@"}
# Sums are written out up to 8 slices of more than 64 cells, and folded from 2**14 cells.
PRODUCTS = [
    *(("za,an->zn", {"z": z, "a": a, "n": n}) for z, a, n in [(1, 8, 65), (2, 1, 9), (9, 9, 64)]),
    *(("za->a", {"z": z, "a": a}) for z, a in [(8, 64), (8, 65), (9, 65), (1, 65)]),
    *(("zatn,zan->ztn", {"z": 2, "a": a, "t": t, "n": 32}) for a, t in [(8, 3), (9, 28), (9, 29), (12, 29), (11, 29)]),
    *(
        ("atn,ztn->zan", {"z": z, "a": a, "t": t, "n": 16})
        for z, a, t in [(3, 4, 9), (4, 4, 7), (4, 4, 8), (9, 3, 400)]
    ),
    ("nzab,nab->nz", {"z": 3, "a": 2, "b": 5, "n": 7}),
    ("zab,an,bn,zn->", {"z": 3, "a": 9, "b": 9, "n": 70}),
    ("yz,zt,ta,ab,bn,ny,zn->yn", {"y": 2, "z": 3, "t": 4, "a": 5, "b": 2, "n": 6}),
    ("yz,zt,ta,ab,bn,ny->yn", {"y": 2, "z": 3, "t": 4, "a": 5, "b": 2, "n": 6}),
]


def named(letters):
    return tuple(DIMS[letter] for letter in letters)


@pytest.mark.parametrize(("formula", "sizes"), PRODUCTS)
def test_a_product_and_its_gradient(formula, sizes):
    inputs, output = formula.split("->")
    inputs, rng = inputs.split(","), np.random.default_rng(0)
    arrays = [rng.normal(size=[sizes[letter] for letter in letters]) for letters in inputs]
    weights = rng.normal(size=[sizes[letter] for letter in output])

    def product(*arrays):
        return contract(map(Tensor, arrays, map(named, inputs)), named(output)).array(named(output))

    def with_gradient(*arrays):
        return product(*arrays), jax.grad(lambda *xs: (product(*xs) * weights).sum())(*arrays)

    with engine_settings():
        value, gradient = jax.jit(with_gradient)(*arrays)
    assert_allclose(value, np.einsum(formula, *arrays), atol=1e-10)
    adjoint = f"{','.join([*inputs, output])}->{inputs[0]}"
    assert_allclose(gradient, np.einsum(adjoint, np.ones_like(arrays[0]), *arrays[1:], weights), atol=1e-10)


@pytest.mark.parametrize("categories", [64, 65])
@pytest.mark.parametrize("output", ["zn", "zy", "yn", ""])
@pytest.mark.parametrize("first_only", [False, True])
def test_codes_are_gathered_and_scattered_as_their_one_hot_table(categories, output, first_only):
    rng = np.random.default_rng(0)
    table, posterior = rng.normal(size=(3, categories)), rng.normal(size=(3, 5, 7))
    codes, steps = rng.integers(categories, size=(5, 7), dtype=np.int32), np.eye(5)[0] if first_only else np.ones(5)

    def product(table, posterior, codes):
        operands = [Tensor(table, named("zy")), Tensor(posterior, named("ztn")), Ones("#a", 2)]
        operands += [Index("y", categories, Tensor(codes, named("tn"))), First(steps, ("@t",))][: 1 + first_only]
        return contract(operands, named(output)).array(named(output))

    with engine_settings():
        value = jax.jit(product)(table, posterior, codes)
    expected = 2 * np.einsum(f"zy,ztn,tny,t->{output}", table, posterior, np.eye(categories)[codes], steps)
    assert_allclose(value, expected, atol=1e-10)
