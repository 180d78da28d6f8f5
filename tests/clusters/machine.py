"""What a private cluster needs of this machine, and running a command beside one."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.recipes.driving import ROOT


def needs(*programs):
    """Return a marker that skips a test unless the machine has these, and allows namespaces."""
    reason = next(
        (f"{x} is not installed" for x in ("unshare", "ip", *programs) if not shutil.which(x)), ""
    )
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    if not reason and subprocess.run(trial, capture_output=True).returncode:
        reason = "making namespaces needs root"
    return pytest.mark.skipif(bool(reason), reason=reason)


def run_beside(script, *command):
    """Run a command in the cluster that `script` starts, and return all that it prints."""
    result = subprocess.run(
        [Path(__file__).with_name(script), *command],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
