import json
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_uses_the_public_api_and_shows_clean_results(path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if "outputs" in cell]
    source = "".join(line for cell in cells for line in cell["source"])
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert set(re.findall(r"(?:from|import) nnlab\.(\w+)", source)) <= {"bench"}
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]


@pytest.mark.notebooks
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_from_top_to_bottom(path, tmp_path):
    client = nbclient.NotebookClient(
        nbformat.read(path, 4), resources={"metadata": {"path": tmp_path}}
    )
    cells = [cell for cell in client.execute().cells if cell.cell_type == "code"]
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
