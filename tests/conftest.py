"""The tests' time goes into compiling, so tests that share code share a worker."""

import gc
import os
import re

import pytest
from cases import CASES
from stepping import on_executor

from fedecomp.learning import search

# No test, nor any process that it starts, reads or writes the user's compiled code.
os.environ["FEDECOMP_CACHE"] = "off"
# The workers fill the cores, so dividing a compilation between threads only adds work. The code is the same.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
# Tracing makes many objects and few cycles.
gc.set_threshold(50_000, 20, 20)

# The files whose subject is the default fit, and what names such a test in another file.
AS_USERS_RUN_IT = "acceleration checkpoints disk_cache docs init kernels priors search stopping undefined_links"
DEFAULT_FITS = "compiles_nothing"
# Cases that compile for long, of tests that keep other cases. Only `pytest -m slow` runs them.
SLOW = re.compile(
    r"test_degenerate_data\w+\[(switching|pim|factorial|input_output|coupled|mixture_hmm|linear|autoregressive)"
    r"|test_missing_values_are_marginalised\[(switching|pim|factorial|linear|input_output|coupled|bayesian)"
    r"|test_one_training_sample\[(switching|pim|factorial|input_output|coupled|mixture_hmm|linear|factor_an)"
    r"|test_sequences_of_one_step\[(switching|factorial|input_output|coupled|mixture_hmm)"
    r"|those_of_whole_chains\[(linear|input_output|mixture_hmm)"
    r"|take_the_same_steps\[input_output"
    r"|are_a_mixture_each\[30"
    r"|test_values_and_gradients\[(quadrature|pim)"
    r"|agrees_with_the_judge\[(1[5-9]|2\d)\]"
    r"|test_scikit_learn_check\[(Fisher|TOP)"
)


@pytest.fixture(autouse=True)
def one_start_on_the_executor(request, monkeypatch):
    """A race of starts in a compiled loop takes twice as long to compile. Other tests fit as large jobs do."""
    if request.path.stem.removeprefix("test_") not in AS_USERS_RUN_IT.split() and DEFAULT_FITS not in request.node.name:
        on_executor(monkeypatch)
        monkeypatch.setattr(search, "_budget", lambda _: 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.name):
            item.add_marker(pytest.mark.slow)
        parameters = item.name.partition("[")[2]
        case = max((name for name in CASES if parameters.startswith(name)), key=len, default=None)
        if item.path.stem != "test_random_models":  # No two of those share any code.
            item.add_marker(pytest.mark.xdist_group(case or item.path.stem))
