import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import assert_close, problem, stacked
from training import test_meshes as meshes

import nnlab

LAYERS = [nnlab.Dense(8), nnlab.Tanh(), nnlab.Dropout(0.3), nnlab.Dense(3)]
SGD = optax.sgd(0.1, momentum=0.9)


def task(rows=23):
    penalty = nnlab.L2(0.01), nnlab.L1(0.001)
    objective, params, x, y = problem(LAYERS, 4, nnlab.SoftmaxCrossEntropy(), penalty, rows)
    return objective, params, (x, y.argmax(1))


@pytest.mark.parametrize(
    ("method", "batch_size", "rows"),
    [("backprop", 10, 23), ("autodiff", 7, 21), ("backprop", None, 23)],
)
def test_several_devices_give_what_one_does(method, batch_size, rows, compilations):
    objective, params, data = task(rows)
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


def test_a_batch_is_really_split():
    def first_column(params, trace):
        hidden = trace.outputs["tanh1"]
        jax.debug.inspect_array_sharding(hidden, callback=seen.append)
        return hidden[:, 0]

    seen, settings = [], {"optimizer": SGD, "epochs": 1, "devices": jax.devices("cpu")}
    nnlab.fit(*task(42), batch_size=21, metrics={"first": first_column}, **settings)
    assert {sharding.shard_shape((21, 8)) for sharding in seen} == {(7, 8)}


@pytest.mark.parametrize("members", [2, 6])
def test_members_are_split(members):
    objective, params, data = task()
    params = stacked(params, members)
    settings, devices = {"optimizer": SGD, "epochs": 2, "batch_size": 23}, jax.devices("cpu")
    one = nnlab.fit_many(objective, params, data, **settings)
    several = nnlab.fit_many(objective, params, data, devices=devices, **settings)
    assert_close((several.params, several.history), (one.params, one.history), 1e-5)
    w = several.params["dense1"]["w"]
    assert w.devices() == set(devices)
    if members == 6:  # two are padded to three, and cut back for the result
        assert [shard.data.shape for shard in w.addressable_shards] == [(2, 4, 8)] * 3
    assert (len(several), len(w)) == (members, members)


WORKER = """
import gc, sys
gc.disable()  # tracing makes many objects, and JAX keeps them
import jax
rank, port, out = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_traceback_in_locations_limit", 0)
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
nnlab.fit(lambda w, x, y, key: w * x.mean(), 1.0, own, devices=jax.local_devices(), **alone)

from training.test_meshes import OBJECTIVE, SETTINGS, X, Y, assert_sharded_like, shard
mesh = jax.make_mesh((2, 2), ("model", "data"))  # so each process holds half of a weight
params, data = shard(mesh), shard(mesh, (X, Y), jax.P("data"))
settings = SETTINGS | {"validation": data, "resume": True, "callback": lambda *_: None}
settings["checkpoint"] = out.replace(f"{rank}.npz", "sharded")
nnlab.fit(OBJECTIVE, params, data, **settings | {"epochs": 1})
assert_sharded_like(params, nnlab.fit(OBJECTIVE, params, data, **settings | {"epochs": 2}))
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

    call = meshes.OBJECTIVE, meshes.PARAMS, (meshes.X, meshes.Y)
    resumed = nnlab.fit(*call, checkpoint=tmp_path / "sharded", resume=True, **meshes.SETTINGS)
    assert_close(resumed.state, nnlab.fit(*call, **meshes.SETTINGS).state, 1e-5)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"batch_size": None}, {"devices": 3}])
def test_streaming_gives_the_same(options):
    objective, params, data = task()
    settings = {"optimizer": SGD, "epochs": 3, "batch_size": 4} | options
    resident = nnlab.fit(objective, params, data, **settings | {"devices": None})
    if "devices" in options:
        settings["devices"] = jax.devices("cpu")
    streamed = nnlab.fit(objective, params, data, stream=True, **settings)
    assert_close((streamed.state, streamed.history), (resident.state, resident.history), 1e-5)


def test_a_memory_map_streams_by_itself_and_is_checked_first(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (60_000, 1000))
    y, settings = np.arange(60_000.0), {"optimizer": optax.sgd(0.0), "epochs": 1, "batch_size": 500}

    def loss(w, x, y, key):
        return w * (x[:, 0] + y).mean()

    tracemalloc.start()
    result = nnlab.fit(loss, 1.0, (mapped, y), **settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.history["loss"][0] == pytest.approx(y.mean(), rel=1e-5)
    assert peak < 4 * mapped.size * 0.8  # as int32
    y[-1] = np.nan
    with pytest.raises(ValueError, match=r"counting rows from \d+: y holds nan"):
        nnlab.fit(loss, 1.0, (mapped, y), **settings)
