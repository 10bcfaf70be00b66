"""The other tests run on an unoptimised compiler and under stricter settings, and users do not."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest


def test_those_marked_pass_under_jaxs_defaults_too():
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "defaults", "-p", "no:cacheprovider"]
    files = [
        p for p in Path(__file__).parent.rglob("*.py") if "mark.defaults" in p.read_text("utf-8")
    ]
    done = subprocess.run(
        [*command, *files],
        cwd=Path(__file__).parent.parent,
        env=env | {"NNLAB_TEST_DEFAULTS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.defaults
def test_each_run_has_the_settings_that_it_claims():
    is_default = "NNLAB_TEST_DEFAULTS" in os.environ
    assert (jax.config.jax_default_matmul_precision is None) == is_default
    assert not (is_default and "optimization_level" in os.environ["XLA_FLAGS"])
