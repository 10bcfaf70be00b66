import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if EXAMPLE.search(p.read_text("utf-8"))
]


def test_importing_changes_nothing_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import nnlab
assert {name: jax.config.values[name] for name in before} == before
assert not {"pandas", "matplotlib", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        for example in EXAMPLE.findall(page.read_text("utf-8")):
            exec(compile(example, page.name, "exec"), namespace)
