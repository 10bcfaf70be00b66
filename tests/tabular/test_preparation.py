import numpy as np
import pytest

from nnlab.datasets import read_table
from nnlab.tabular import problem, targets
from nnlab.tabular.scaling import standardising


@pytest.fixture
def table_of(tmp_path):
    def table_of(labels):
        rows = "".join(f"{i},{label}\n" for i, label in enumerate(labels))
        (tmp_path / "t.csv").write_text("x,y\n" + rows)
        return read_table(tmp_path / "t.csv")

    return table_of


def test_standardising_keeps_its_digits_and_leaves_constants_alone():
    noise = np.random.default_rng(0).standard_normal(1000)
    x = np.c_[1.7e9 + noise, np.full(1000, 0.1), 1e200 * noise, 1e-200 * noise]
    scaling = standardising(x)
    z, expected = scaling.apply(x), (noise - noise.mean()) / noise.std()
    np.testing.assert_allclose(z, np.c_[expected, 0 * noise, expected, expected], atol=1e-6)
    assert scaling.scale[1] == standardising(np.full((999, 1), 0.1, np.float32)).scale[0] == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_stratified_and_seeded(seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(range(4), [100, 50, 5, 1]))
    mask = targets.held_out(groups, seed)
    assert np.bincount(groups[mask], minlength=4).tolist() == [20, 10, 1, 0]
    assert (mask == targets.held_out(groups, seed)).all()
    assert (mask != targets.held_out(groups, seed + 1)).any()


def test_only_training_rows_set_the_scaling(table_of):
    table = table_of(np.arange(50) ** 2 / 7)
    ready = problem.from_tables(*problem.schema_of(table, "mlp", None), table, None, 0, True)
    for train, test in zip(ready.train, ready.test, strict=True):
        assert (train.mean(), train.std()) == pytest.approx((0, 1), abs=1e-6)
        assert abs(np.r_[train, test].mean()) > 1e-4


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (["+1", "-1", "1.0"] * 4, "classification", ["-1", "+1"]),
        ([10, 2, 1] * 4, "classification", ["1", "2", "10"]),
        (["NA", "1", "2"] * 4, "classification", ["1", "2", "NA"]),
        (range(12), "regression", None),
        ([0.5, 1.5, 2.5] * 4, "regression", None),
    ],
)
def test_the_task_follows_the_target(labels, task, classes, table_of):
    schema, _ = problem.schema_of(table_of(labels), "mlp", None)
    assert (schema.task, schema.labels) == (task, classes)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([*range(20), "NA"], "line 22: the target 'NA'"), (["yes", "Yes", "no"] * 4, "only in case")],
)
def test_a_doubtful_target_needs_the_option(labels, message, table_of):
    with pytest.raises(ValueError, match=message):
        problem.schema_of(table_of(labels), "mlp", None)
    assert len(problem.schema_of(table_of(labels), "mlp", "classification")[0].labels) == len(
        set(labels)
    )


def test_a_second_file_is_read_by_what_the_first_showed(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("x;y\n1,5;a\n2,5;b")
    schema, _ = problem.schema_of(read_table(path), "mlp", None)
    for text in ("x\n1,1\n1,9", "1,1\n1,9", "2024;X\n7;1,1\n8;1,9"):
        path.write_text(text)
        table = schema.read(path)
        assert table.x.tolist() == [[1.1], [1.9]]
        assert bool(table.notes) == ("x" not in text.lower())
