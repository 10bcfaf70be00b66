import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import assert_same_bits, problem

import nnlab
from nnlab.training import job, loop

NOISY_ADAM = optax.chain(optax.adam(0.02), optax.add_noise(1e-6, 0.5, 0))  # its state holds a key


def train(many=False, **options):
    layers = [nnlab.Dense(8), nnlab.Tanh(), nnlab.Dropout(0.3), nnlab.Dense(3)]
    objective, params, x, y = problem(layers, rows=32)
    if many:
        params = jax.vmap(objective.net.init)(jax.random.split(jax.random.key(0), 2))
    settings = {
        "optimizer": NOISY_ADAM,
        "epochs": 60,
        "batch_size": 4,
        "validation": (x[24:], y[24:]),
        "patience": 4,
    }
    return (nnlab.fit_many if many else nnlab.fit)(
        objective, params, (x[:24], y[:24]), **settings | options
    )


def assert_same_run(a, b):
    assert str((a.stop_reason, a.best_epoch)) == str((b.stop_reason, b.best_epoch))
    assert_same_bits(
        (a.params, a.state.params, a.state.opt_state[0]),
        (b.params, b.state.params, b.state.opt_state[0]),
    )
    assert str({k: v.tolist() for k, v in a.history.items()}) == str(
        {k: v.tolist() for k, v in b.history.items()}
    )


def test_killed_after_its_best_epoch_and_resumed(tmp_path):
    path, whole = tmp_path / "run.safetensors", train()
    assert whole.stop_reason == "patience"
    script = f"""
import os, conftest
from training.test_checkpoint import train
kill = lambda epoch, *_: epoch > {whole.best_epoch} and os._exit(9)
train(checkpoint={str(path)!r}, callback=kill)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent.parent).returncode
        == 9
    )
    assert_same_bits(nnlab.load(path)[1], whole.params)
    seen = []
    assert_same_run(
        train(checkpoint=path, resume=True, callback=lambda epoch, *_: seen.append(epoch)), whole
    )
    assert seen == list(range(whole.best_epoch + 2, whole.epochs))
    assert_same_run(train(checkpoint=path, resume=True), whole)  # a finished run stays finished


@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_in_the_middle_of_an_epoch_and_resumed(many, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_MAX_STEPS", 2)
    whole, calls, run_windows = train(many), iter(range(99)), loop.run_windows

    def interrupted(*args):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return run_windows(*args)

    options = {"checkpoint": tmp_path / "run", "resume": True, "checkpoint_every": 99}
    with monkeypatch.context() as patch:
        patch.setattr(loop, "run_windows", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(many, **options)
    monkeypatch.undo()
    assert_same_run(train(many, **options), whole)


def test_a_checkpoint_is_never_overwritten_or_taken_for_another_runs(tmp_path):
    path = tmp_path / "run"
    train(epochs=1, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="resume=True"):
        train(checkpoint=path)
    for name, value in {
        "key": jax.random.key(1),
        "batch_size": 5,
        "optimizer": optax.sgd(0.1),
    }.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            train(checkpoint=path, resume=True, **{name: value})
    faster = optax.chain(optax.adam(0.03), optax.add_noise(1e-6, 0.5, 0))
    for name, value in {
        "optimizer": faster,
        "validation": (np.ones((8, 4)), np.ones((8, 3))),
    }.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            train(checkpoint=path, resume=True, **{name: value})
    assert path.read_bytes() == before
    with pytest.raises(OSError, match="cannot write"):
        train(checkpoint=tmp_path / "missing" / "run")
