"""A forked worker gets an error that says to spawn, and never hangs. Spawned workers and joblib's work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_fits_in_pools_of_processes():
    script = Path(__file__).with_name("pools.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
