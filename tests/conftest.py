"""The tests' time goes into compiling, so tests that share code share a worker."""

import os

import pytest
from cases import CASES
from stepping import on_executor

from fedecomp.learning import search

# No test, nor any process that it starts, reads or writes the user's compiled code.
os.environ["FEDECOMP_CACHE"] = "off"

# The files whose subject is the default fit, and what names such a test in another file.
AS_USERS_RUN_IT = "acceleration checkpoints disk_cache docs init kernels priors search stopping undefined_links"
DEFAULT_FITS = "compiles_nothing"


@pytest.fixture(autouse=True)
def one_start_on_the_executor(request, monkeypatch):
    """A race of starts in a compiled loop takes twice as long to compile. Other tests fit as large jobs do."""
    if request.path.stem.removeprefix("test_") not in AS_USERS_RUN_IT.split() and DEFAULT_FITS not in request.node.name:
        on_executor(monkeypatch)
        monkeypatch.setattr(search, "_budget", lambda _: 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.name.partition("[")[2]
        case = max((name for name in CASES if parameters.startswith(name)), key=len, default=None)
        if item.path.stem != "test_random_models":  # No two of those share any code.
            item.add_marker(pytest.mark.xdist_group(case or item.path.stem))
