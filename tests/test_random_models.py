"""Random programs against the judge. `python tests/fuzz.py` runs more of them."""

import fuzz
import pytest


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_agrees_with_the_judge(seed):
    print(fuzz.script(seed))
    assert fuzz.check_seed(seed) != "impossible"
