"""What the released nnlab saved opens whole, and its checkpoints resume."""

import io
import shutil

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import released
import safetensors.numpy
from released import FOLDER, waves
from support import Gain, assert_close, assert_same_bits

import nnlab
from nnlab.cli import main
from nnlab.training import job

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


def test_a_table_model_fills_a_gap_with_its_mean(tmp_path, capsys):
    path = FOLDER / "table_regression.safetensors"
    mean = safetensors.numpy.load_file(path)["table.x_mean"][1]
    (tmp_path / "t.csv").write_text(f"a,b\n0.5,NA\n0.5,{mean}\n" + "0.5,0.9\n" * 38)
    assert main(["predict", str(path), str(tmp_path / "t.csv")]) == 0
    _, filled, given, other, *_ = capsys.readouterr().out.split()
    assert filled == given != other


@pytest.mark.parametrize(
    ("run", "change"),
    [
        ("fit", {"optimizer": optax.chain(optax.adamw(0.02), optax.add_noise(1e-8, 0.5, 0))}),
        ("fit", {"key": jax.random.key(1)}),
        ("series", {"optimizer": optax.adam(0.01, b2=0.9)}),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(run, change, tmp_path):
    path = shutil.copy(FOLDER / f"checkpoint_{run}.safetensors", tmp_path)
    with pytest.raises(ValueError, match="of a run with another"):
        released.train(run, 6, checkpoint=path, resume=True, **change)


@pytest.mark.parametrize("run", released.RUNS)
def test_a_checkpoint_resumes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_MAX_EPOCHS", 2)  # or the third epoch would be run again, not read
    path, seen = shutil.copy(FOLDER / f"checkpoint_{run}.safetensors", tmp_path), []
    result = released.train(
        run, 6, checkpoint=path, resume=True, callback=lambda epoch, *_: seen.append(epoch)
    )
    assert seen == list(range(1 if run == "long_epochs" else 3, 6))
    assert_close(result.params["dense1"]["w"], EXPECTED[f"{run}.params"], 1e-3)
    assert_close(result.history["loss"], EXPECTED[f"{run}.loss"], 1e-4)


def test_a_schedule_free_run_is_validated_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_MAX_EPOCHS", 2)
    path = shutil.copy(FOLDER / "checkpoint_schedule_free.safetensors", tmp_path)
    resumed = released.train("fit", 4, checkpoint=path, resume=True, **released.SCHEDULE_FREE)
    whole = released.train("fit", 4, **released.SCHEDULE_FREE)
    assert_same_bits((resumed.params, resumed.history), (whole.params, whole.history))
