import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import assert_close, problem

import nnlab
from nnlab.training import data as feed
from nnlab.training import job

LAYERS = [nnlab.Dense(8), nnlab.Tanh(), nnlab.Dropout(0.3), nnlab.Dense(3)]
SGD = optax.sgd(0.1, momentum=0.9)


def task(rows=23):
    penalty = nnlab.L2(0.01), nnlab.L1(0.001)
    objective, params, x, y = problem(LAYERS, 4, nnlab.SoftmaxCrossEntropy(), penalty, rows)
    return objective, params, (x, y.argmax(1))


@pytest.mark.parametrize(
    ("method", "batch_size"), [("backprop", 10), ("autodiff", 7), ("backprop", None)]
)
def test_several_devices_give_what_one_does(method, batch_size, compilations):
    objective, params, data = task()
    settings = {
        "optimizer": SGD,
        "epochs": 3,
        "batch_size": batch_size,
        "method": method,
        "validation": data,
    }
    devices = jax.devices("cpu")
    one = nnlab.fit(objective, params, data, **settings)
    several = nnlab.fit(objective, params, data, devices=devices, **settings)
    assert_close((several.params, several.history), (one.params, one.history), 1e-5)
    assert all(leaf.devices() == set(devices) for leaf in jax.tree.leaves(several.params))
    with compilations() as seen:
        nnlab.fit(objective, params, data, devices=devices, **settings)
    assert seen == []


def test_an_uneven_batch_is_really_split(monkeypatch):
    programs, run_epochs = [], nnlab.training.loop.run_epochs

    def watched(*args):
        programs.append(jax.jit(run_epochs).lower(*args).compile().as_text())
        return run_epochs(*args)

    monkeypatch.setattr(nnlab.training.loop, "run_epochs", watched)
    nnlab.fit(*task(40), optimizer=SGD, epochs=1, batch_size=20, devices=jax.devices("cpu"))
    assert "all-reduce" in programs[0]
    assert "f32[7,8]" in programs[0]  # a third of the hidden layer's 20 rows, rounded up


@pytest.mark.parametrize("members", [2, 6])
def test_members_are_split(members, key, monkeypatch):
    shares, run_epochs = [], nnlab.training.loop.run_epochs

    def watched(*args):
        run, *logs = run_epochs(*args)
        shares[:] = [
            shard.data.shape for shard in run.state.params["dense1"]["w"].addressable_shards
        ]
        return run, *logs

    monkeypatch.setattr(nnlab.training.loop, "run_epochs", watched)
    objective, _, data = task()
    params = jax.vmap(objective.net.init)(jax.random.split(key, members))
    settings, devices = {"optimizer": SGD, "epochs": 2, "batch_size": 23}, jax.devices("cpu")
    one = nnlab.fit_many(objective, params, data, **settings)
    several = nnlab.fit_many(objective, params, data, devices=devices, **settings)
    assert_close((several.params, several.history), (one.params, one.history), 1e-5)
    w = several.params["dense1"]["w"]
    assert w.devices() == set(devices)
    assert shares == [(-(-members // 3), 4, 8)] * 3  # two members are padded to three
    assert (len(several), len(w)) == (members, members)


WORKER = """
import sys, jax
rank, port, out = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import nnlab, numpy as np
from training.test_devices import SGD, task
objective, params, data = task()
own = tuple(array[:9] if rank == 0 else array[9:] for array in data)
settings = {"optimizer": SGD, "epochs": 3, "batch_size": 10, "validation": own}
settings["checkpoint"] = out + ".both"
result = nnlab.fit(objective, params, own, devices=jax.devices(), **settings)
np.savez(out, *jax.tree.leaves((result.params, result.history)))
alone = {"optimizer": SGD, "epochs": 1, "batch_size": None, "checkpoint": out + ".run"}
nnlab.fit(objective, params, own, devices=jax.local_devices(), **alone)
"""


def test_two_processes_with_unequal_parts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    outs = [tmp_path / f"{rank}.npz" for rank in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(rank), port, out], cwd=Path(__file__).parent.parent
        )
        for rank, out in enumerate(outs)
    ]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    written = sorted(path.name for path in tmp_path.glob("*.npz.*"))
    assert written == ["0.npz.both", "0.npz.run", "1.npz.run"]
    first, second = (list(np.load(out).values()) for out in outs)
    assert_close(first, second, 0)
    objective, params, data = task()
    alone = nnlab.fit(
        objective, params, data, optimizer=SGD, epochs=3, batch_size=10, validation=data
    )
    assert_close(first, jax.tree.leaves((alone.params, alone.history)), 1e-5)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"batch_size": None}, {"devices": 3}])
def test_streaming_gives_the_same(options, monkeypatch):
    objective, params, data = task()
    settings = {"optimizer": SGD, "epochs": 3, "batch_size": 4} | options
    resident = nnlab.fit(objective, params, data, **settings | {"devices": None})
    if "devices" in options:
        settings["devices"] = jax.devices("cpu")
    monkeypatch.setattr(job, "_MAX_CHUNK", 40)
    streamed = nnlab.fit(objective, params, data, stream=True, **settings)
    assert_close((streamed.state, streamed.history), (resident.state, resident.history), 1e-5)


def test_a_memory_map_streams_by_itself_and_is_checked_first(tmp_path, monkeypatch):
    for module, name in ((job, "_MAX_CHUNK"), (feed, "_CHECKED_ELEMENTS")):
        monkeypatch.setattr(module, name, 40_000)
    objective, params, (x, y) = task(400_000)
    np.save(tmp_path / "x.npy", x)
    mapped, settings = (
        np.load(tmp_path / "x.npy", "r+"),
        {"optimizer": SGD, "epochs": 1, "batch_size": 1000},
    )
    nnlab.fit(objective, params, (mapped, y), **settings)
    tracemalloc.start()
    nnlab.fit(objective, params, (mapped, y), **settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 6
    mapped[390_007, 2] = np.nan
    with pytest.raises(ValueError, match="from 390000: x holds nan at row 7, column 2"):
        nnlab.fit(objective, params, (mapped, y), **settings)


def test_each_chunk_is_read_while_the_one_before_trains(monkeypatch):
    events, take = [], feed.Streamed.take

    def watch(owner, name, event, function):
        monkeypatch.setattr(owner, name, lambda *a: events.append(event) or function(*a))

    watch(feed.Streamed, "take", "read", take)
    watch(nnlab.training.loop, "advance", "call", nnlab.training.loop.advance)
    for name in ("run_windows", "run_epochs"):
        watch(nnlab.training.loop, name, "train", getattr(nnlab.training.loop, name))
    monkeypatch.setattr(job, "_MAX_CHUNK", 40)
    nnlab.fit(*task(), optimizer=SGD, epochs=2, batch_size=4, stream=True)
    first, last = ["read", "call", "read", "train", "read"], ["call", "train"]
    assert events == [*first, *["call", "train", "read"] * 4, *last]


def test_a_streams_order_needs_no_device():
    seed, rows = np.array([7, 2**32 - 1], np.uint32), np.arange(1000, dtype=np.int32)
    with jax.transfer_guard("disallow_explicit"):
        on_the_host = feed.shuffled(seed, np.array([45]), rows, 1000)
    on_the_device = jax.jit(feed.shuffled, static_argnums=3)(seed, np.int32(45), rows, 1000)
    np.testing.assert_array_equal(on_the_host, on_the_device)


def test_all_of_the_data_counts_towards_streaming(monkeypatch):
    monkeypatch.setattr(feed, "memory_of_device", lambda: 1000)
    small, large, dtype = np.ones((10, 1)), np.ones((10, 10)), np.dtype("float32")
    assert not feed.should_stream((large, small), None, dtype)
    assert not feed.should_stream((large, large), None, dtype)  # one array
    assert feed.should_stream((large, large.copy()), None, dtype)
    assert feed.should_stream((large, small), (large.copy(), small), dtype)
