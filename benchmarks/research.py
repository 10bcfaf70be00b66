"""What per-example clipping costs, and a variational autoencoder beside one in plain JAX.

    python benchmarks/research.py [clipping] [vae]

The VAE is 784-400-20 with ReLUs, on MNIST's grey pixels with a cross-entropy: Adam at 1e-3, batch
100, 10 epochs. Both versions start from the same weights, and draw their own noise and order.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from training_speed import make_data, race

import nnlab

EPOCHS, BATCH, ADAM = 10, 100, optax.adam(1e-3)


def clipping():
    net, data = nnlab.mlp((784, 256, 128, 10), "relu"), jax.device_put(make_data(20 * 512, 784))
    objective, params = (
        nnlab.Objective(net, nnlab.SoftmaxCrossEntropy()),
        net.init(jax.random.key(0)),
    )

    def run(method):
        settings = {"optimizer": ADAM, "epochs": 5, "batch_size": 512, "method": method}
        return lambda: jax.block_until_ready(nnlab.fit(objective, params, data, **settings).params)

    print("784-256-128-10, batch 512")
    race({"nnlab": run("backprop"), "clipped": run(nnlab.clip_per_example(1.0))}, 100, rounds=7)


def plain_loss(params, x, key):
    """Minus the evidence lower bound."""

    def dense(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    mean, v = jnp.split(dense("dense2", jax.nn.relu(dense("dense1", x))), 2, 1)
    z = mean + jnp.exp(v / 2) * jax.random.normal(key, mean.shape)
    scores = dense("dense4", jax.nn.relu(dense("dense3", z)))
    divergence = 0.5 * (mean**2 + jnp.exp(v) - v - 1).sum(1)
    return (optax.sigmoid_binary_cross_entropy(scores, x).sum(1) + divergence).mean()


@jax.jit
def plain_epoch(state, x, key):
    def step(state, drawn):
        (params, moments), (rows, key) = state, drawn
        updates, moments = ADAM.update(jax.grad(plain_loss)(params, x[rows], key), moments)
        return (optax.apply_updates(params, updates), moments), None

    order, noise = jax.random.split(key)
    rows = jax.random.permutation(order, len(x)).reshape(-1, BATCH)
    return jax.lax.scan(step, state, (rows, jax.random.split(noise, len(rows))))[0]


def vae():
    data = nnlab.datasets.mnist()
    x, test = jax.device_put((data.train[0], data.test[0]))
    net = nnlab.autoencoder((784, 400, 20), "relu", variational=True)
    terms = {"dense2": nnlab.GaussianKL(1.0)}
    objective = nnlab.Objective(net, nnlab.SigmoidCrossEntropy(), activity=terms)
    start, draws = net.init(jax.random.key(0)), jax.random.split(jax.random.key(1), 5)

    ours = nnlab.fit(objective, start, (x, x), optimizer=ADAM, epochs=EPOCHS, batch_size=BATCH)
    state = start, ADAM.init(start)
    for key in jax.random.split(jax.random.key(2), EPOCHS):
        state = plain_epoch(state, x, key)
    bounds = {
        "nnlab": [objective.value(ours.params, test, test, key) for key in draws],
        "nnlab's weights, by the plain code": [plain_loss(ours.params, test, key) for key in draws],
        "plain JAX": [plain_loss(state[0], test, key) for key in draws],
    }
    for name, values in bounds.items():
        print(f"{name:35} test bound {-np.mean(values):.2f} nats an image")
    print(f"its KL term in the last epoch: {ours.history['dense2.gaussiankl'][-1]:.1f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("clipping", "vae"):
        {"clipping": clipping, "vae": vae}[name]()
