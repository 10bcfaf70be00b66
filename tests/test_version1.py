"""What the released nnlab saved opens whole, and its checkpoints resume."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import released
from released import FOLDER, waves
from support import Gain, assert_close, assert_same_bits

import nnlab
from nnlab.cli import main

EXPECTED = dict(np.load(FOLDER / "expected.npz"))


@pytest.mark.parametrize("name", released.NETWORKS)
def test_a_network_opens(name):
    net, params = nnlab.load(FOLDER / f"{name}.safetensors", [Gain])
    assert net == released.NETWORKS[name]()
    assert_same_bits(params, released.start(net))
    assert_close(net.apply(params, waves(3, *net.input_shape)), EXPECTED[name], 1e-5)


def test_pca_opens():
    assert_close(nnlab.load(FOLDER / "pca.safetensors").encode(waves(3, 4)), EXPECTED["pca"], 1e-5)


@pytest.mark.parametrize("task", released.TABLES)
def test_a_table_model_predicts_as_it_did(task, capsys):
    assert main(["predict", f"{FOLDER}/table_{task}.safetensors", f"{FOLDER}/table.csv"]) == 0
    answers = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(answers, pd.read_csv(FOLDER / f"table_{task}.csv"), atol=1e-5)


@pytest.mark.parametrize("run", released.RUNS)
def test_a_checkpoint_resumes(run, tmp_path):
    path, seen = shutil.copy(FOLDER / f"checkpoint_{run}.safetensors", tmp_path), []
    result = released.train(
        run, 6, checkpoint=path, resume=True, callback=lambda epoch, *_: seen.append(epoch)
    )
    assert seen == list(range(1 if run == "long_epochs" else 3, 6))
    assert_close(result.params["dense1"]["w"], EXPECTED[f"{run}.params"], 1e-3)
    assert_close(result.history["loss"], EXPECTED[f"{run}.loss"], 1e-4)
