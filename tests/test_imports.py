"""Importing the package leaves the slow libraries for their first use, and every public name is still there."""

import pickle
import subprocess
import sys

import pytest

import fedecomp as fd

SCRIPT = """
import sys
import numpyro
before = set(sys.modules)
import fedecomp
from fedecomp.models import gaussian_hmm
assert set(fedecomp.__all__) <= set(dir(fedecomp))
print(*set(sys.modules) - before)
"""


def test_the_import_adds_no_slow_library_to_numpyros():
    added = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout.split()
    libraries = ("sklearn", "matplotlib", "pandas", "scipy.stats", "scipy.optimize", "scipy.ndimage")
    assert "fedecomp.models" in added
    assert {*libraries, "fedecomp.estimators", "fedecomp.plots", "fedecomp.research"}.intersection(added) == set()


def test_the_names_that_wait_for_their_use_are_those_of_their_modules():
    names = {}
    exec("from fedecomp import *", names)
    assert set(names) == {"__builtins__", *fd.__all__}
    assert names["GenerativeClassifier"] is fd.estimators.GenerativeClassifier
    assert names["choose_granularity"] is fd.research.choose_granularity
    assert pickle.loads(b"cfedecomp\nTOPFeatures\n.") is fd.estimators.TOPFeatures
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = fd.absent
