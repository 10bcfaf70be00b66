"""Training needs nothing of a model but the `Learner` interface."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import assert_close

from nnlab.training import data, host, job, learner, result


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class WeightedLine:
    """No network and no objective: a tuple of parameters, three arrays, and a metric of its own."""

    work = 1

    def checked(self, data, dtype):
        return tuple(jnp.asarray(array, dtype) for array in data)

    def measure(self, params, batch):
        (slope, offset), (x, y, weights) = params, batch
        miss = slope * x + offset - y
        return {"loss": (weights * miss**2).mean(), "worst": abs(miss).max()}

    def gradient(self, params, batch, key):
        grads = jax.grad(lambda p: self.measure(p, batch)["loss"])(params)
        return learner.Slope(self.measure(params, batch), grads)

    watch = measure

    def check_batch_size(self, batch, size):
        pass

    def at_rest(self, params):
        return params

    checked_params = at_rest

    def baseline(self, batch):
        return self.measure((0, 0), batch)

    def held(self, tree, instead):
        return tree

    def settings(self):
        return {}


def test_a_model_that_is_not_nnlabs_trains_streams_and_resumes(key, tmp_path):
    x, y, weights = rows = tuple(np.random.default_rng(0).random((3, 20)))
    optimizer = optax.sgd(0.5, momentum=0.8)
    state = job.first_state(WeightedLine(), (0.0, 0.0), optimizer, None, stacked=False)
    member = job.Member([], None, key, data.shuffle_seed(key))
    for epochs in (5, 150):
        settings = host.Settings(
            epochs=epochs,
            validation=rows,
            stream=True,
            checkpoint=tmp_path / "run",
            resume=True,
            checkpoint_every=99,
        )
        found = host.train(
            WeightedLine(), optimizer, member, state, rows, settings, result.result_of
        )
    assert_close(found.params, tuple(np.polyfit(x, y, 1, w=np.sqrt(weights))), 1e-4)
    assert list(found.history) == ["loss", "worst", "val_loss", "val_worst"]
