"""The tests' time goes into compiling, so tests that share code share a worker."""

import os

import pytest
from cases import CASES

# No test, nor any process that it starts, reads or writes the user's compiled code.
os.environ["FEDECOMP_CACHE"] = "off"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.name.partition("[")[2]
        case = max((name for name in CASES if parameters.startswith(name)), key=len, default=None)
        if item.path.stem != "test_random_models":  # No two of those share any code.
            item.add_marker(pytest.mark.xdist_group(case or item.path.stem))
