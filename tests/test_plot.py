import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from support import Gain, problem

import nnlab
from nnlab import plot


@pytest.fixture(autouse=True)
def every_picture_renders():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO())
    plt.close("all")


def test_learning_curves(key):
    objective, params, x, y = problem([nnlab.Dense(3)])
    settings = {"optimizer": optax.sgd(0.1), "epochs": 5, "validation": (x, y)}
    result, (_, given) = nnlab.fit(objective, params, (x, y), **settings), plt.subplots()
    assert plot.learning_curves(result, ax=given) is given
    _, validation, best = given.lines
    np.testing.assert_allclose(validation.get_ydata(), result.history["val_loss"])
    assert best.get_xdata()[0] == 5
    many = nnlab.fit_many(
        objective, jax.vmap(objective.net.init)(jax.random.split(key, 3)), (x, y), **settings
    )
    ax = plot.learning_curves(many)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(many.history["loss"], 0))
    assert len(ax.collections) == 2


def test_checks():
    inputs = problem([nnlab.Dense(3), Gain(grad_factor=2)])
    ax = plot.check_report(nnlab.cross_check(*inputs))
    assert next(line for line in ax.lines if line.get_label() == "fail").get_xdata() == [0.5]
    flow, taylor = nnlab.gradient_flow(*inputs), nnlab.taylor_test(np.exp, 1.0, np.exp)
    assert list(plot.gradient_flow(flow).lines[0].get_ydata()) == [
        row.delta_norm for row in flow.rows
    ]
    study = nnlab.precision_study(*inputs, precisions=["float16"])
    for ax in (plot.taylor_test(taylor), plot.step_error(taylor), plot.precision_study(study)):
        assert ax.get_xlabel()
        assert (ax.get_yscale(), len(ax.get_legend().texts) > 1) == ("log", True)


def test_the_decision_boundary_is_where_the_network_puts_it():
    objective = nnlab.Objective(nnlab.mlp((2, 1)), nnlab.SquaredError())
    params = {"dense1": {"w": [[0.0], [1.0]], "b": [0.0]}}
    regions = plot.decision_boundary(objective, params, [[0, -1], [1, 1]], [-1, 1]).images[0]
    assert regions.origin == "lower"
    assert (regions.get_array()[:150].max(), regions.get_array()[150:].min()) == (0, 1)


def test_models(key, digits):
    net, (x, y) = nnlab.autoencoder((64, 9), noise=nnlab.MaskingNoise(0.5)), digits.test
    params, model = net.init(key), nnlab.pca(x, 3)
    fig = plot.reconstructions(nnlab.Objective(net, nnlab.SquaredError()), params, x, key=key)
    assert [ax.get_ylabel() for ax in fig.axes] == ["original", "noisy", "rebuilt"]
    np.testing.assert_array_equal(fig.axes[0].images[0].get_array()[:, 9:17], x[1].reshape(8, 8))
    shown = plot.filters(net, params).images[0].get_array()
    np.testing.assert_array_equal(shown[9:, :8], params["dense1"]["w"][:, 8].reshape(8, 8))
    assert [p.get_data().values.sum() for p in plot.weight_histograms(net, params).patches] == [
        576
    ] * 2
    assert len(plot.codes(model.encode(x), [f"$\\{label}$" for label in y]).collections) == 10
    assert [bar.get_height() for bar in plot.scree(model).patches] == list(
        model.explained_variance_ratio
    )
