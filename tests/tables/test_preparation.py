import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nnlab.tables import columns
from nnlab.tables.model import TableModel
from nnlab.tables.problem import TableOptions, from_file
from nnlab.tables.reading.sheet import ReadOptions
from nnlab.tables.scaling import standard_scaling
from nnlab.tables.settings import TrainingSettings
from nnlab.tables.splits import stratified_holdout

RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal(600).round(4)


@pytest.fixture
def prepare(tmp_path):
    """From columns, or a file's text. There is a column x of noise and a target y unless given."""

    def prepare(text=None, columns=None, test=None, **choices):
        if text is None:
            rows = len(next(iter(columns.values())))
            features = {"x": NOISE[:rows]} | {k: v for k, v in columns.items() if k != "y"}
            frame = pd.DataFrame(features | {"y": columns.get("y", np.arange(rows) % 2)})
            text = frame.to_csv(index=False)
        (tmp_path / "t.csv").write_text(text, "utf-8")
        if test:
            (tmp_path / "test.csv").write_text(test, "utf-8")
        return from_file(
            tmp_path / "t.csv", TableOptions(test=test and tmp_path / "test.csv", **choices)
        )

    return prepare


@pytest.fixture
def inputs(tmp_path):
    def inputs(problem, text, **options):
        (tmp_path / "new.csv").write_text(text, "utf-8")
        model = TableModel(problem.schema, None, None, problem.x_scaling, problem.y_scaling)
        x, notes = model.read_inputs(tmp_path / "new.csv", ReadOptions(**options))
        return x.to_array().tolist(), " ".join(notes)

    return inputs


def test_standardising_keeps_its_digits_and_leaves_constants_alone():
    noise = np.random.default_rng(0).standard_normal(1000)
    x = np.c_[1.7e9 + noise, np.full(1000, 0.1), 1e200 * noise, 1e-200 * noise]
    scaling = standard_scaling(x)
    z, expected = scaling.apply(x), (noise - noise.mean()) / noise.std()
    np.testing.assert_allclose(z, np.c_[expected, 0 * noise, expected, expected], atol=1e-6)
    assert scaling.scale[1] == standard_scaling(np.full((999, 1), 0.1, np.float32)).scale[0] == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_stratified_and_seeded(seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(range(4), [100, 50, 5, 1]))
    mask = stratified_holdout(groups, 0.2, seed)
    assert np.bincount(groups[mask], minlength=4).tolist() == [20, 10, 1, 0]
    assert (mask == stratified_holdout(groups, 0.2, seed)).all()
    assert (mask != stratified_holdout(groups, 0.2, seed + 1)).any()


def test_only_training_rows_set_the_scaling(prepare):
    ready = prepare(columns={"y": np.arange(50) ** 2 / 7})
    for train, test in zip(ready.train, ready.test, strict=True):
        assert (train.mean(), train.std()) == pytest.approx((0, 1), abs=1e-6)
        assert abs(np.r_[train, test].mean()) > 1e-4


MIXED = "size,colour,ok,y\n1,red,True,a\n?,blue,False,b\n3,Red,TRUE,a\n8,,False,b\n9,red,True,\n"


def test_columns_are_coded_by_the_training_rows_alone(prepare, inputs):
    ready = prepare(MIXED, test="y,ok,colour,size\na,True,green,99\nb,False,blue,NA", scale=False)
    # size; its flag; blue, red and no colour; false and true
    assert ready.train[0].tolist() == [
        [1, 0, 0, 1, 0, 0, 1],
        [3, 1, 1, 0, 0, 1, 0],
        [3, 0, 0, 1, 0, 0, 1],
        [8, 0, 0, 0, 1, 1, 0],
    ]
    assert ready.test[0].tolist() == [[99, 0, 0, 0, 0, 0, 1], [3, 1, 1, 0, 0, 1, 0]]
    assert ready.columns == [
        ("size", "number", 1),
        ("colour", "2 categories", 1),
        ("ok", "true or false", 0),
        ("y", "target: 2 classes", 0),
    ]
    assert "1 row(s) without a target" in " ".join(ready.notes)

    x, notes = inputs(ready, "OK;size;colour\n1;2,5;pink\nfalse;NaN;RED\n0;1;pink")
    assert x == [[2.5, 0, 0, 0, 0, 0, 1], [3, 1, 0, 1, 0, 1, 0], [1, 0, 0, 0, 0, 1, 0]]
    assert "'colour': 2 cell(s) have a category that was not learnt ('pink')" in notes
    assert inputs(ready, "1,red,")[0] == [[1, 0, 0, 1, 0, 0, 0]]
    with pytest.raises(ValueError, match="line 3, column 'size': 'big' is not a number"):
        inputs(ready, "size,colour,ok\n1,red,True\nbig,red,True")


DAYS = pd.date_range("2020-01-01", periods=20).repeat(2)


@pytest.mark.parametrize(
    ("name", "cells", "taken_for"),
    [
        ("a", range(892, 932), "left out: a row counter"),
        ("a", RNG.permutation(40), "left out: a row counter"),
        ("a", np.sort(RNG.choice(60, 40, replace=False)), "left out: a row counter"),
        ("CustomerId", RNG.choice(10**8, 40, replace=False), "left out: a row counter"),
        ("paid", RNG.choice(10**6, 40, replace=False), "number"),
        ("store_id", RNG.integers(0, 5, 40), "number"),
        ("Unnamed: 0", RNG.integers(0, 5, 40), "left out: an exported index"),
        *(
            ("a", DAYS.strftime(form), "left out: dates")
            for form in ("%F", "%d.%m.%Y", "%m/%d/%y %H:%M", "%d-%b-%Y", "%B %d, %Y", "%Y%m%d")
        ),
        ("a", [f"person {i % 37}" for i in range(40)], "left out: text that is nearly unique"),
        (
            "a",
            [*range(28), *(f"PC {i}" for i in range(12))],
            "left out: text that is nearly unique",
        ),
        ("a", ["2", "3", "4", "5more"] * 10, "4 categories"),
        ("a", ["10-19", "20-29"] * 20, "2 categories"),
        ("a", ["A", "a", "None", "none"] * 10, "3 categories"),
        ("a", ["5%", "7.5%"] * 20, "number, 12% as 0.12"),
    ],
)
def test_what_a_column_is_taken_for(name, cells, taken_for, prepare):
    assert prepare(columns={name: cells}).columns[1].taken_for == taken_for
    assert 1 in prepare(columns={name: cells}, keep=[name]).schema.features


def test_case_that_is_mixed_within_words_keeps_categories_apart(prepare, inputs):
    genotypes = ["AABB", "AaBb", "aabb", "AAbb"]
    problem = prepare(columns={"gene": genotypes * 10}, drop=["x"])
    categories = problem.schema.codings[0].categories
    assert sorted(categories) == sorted(genotypes)
    x, notes = inputs(problem, "\n".join(["gene", *categories, "aaBB"]))
    assert x == np.eye(5, 4).tolist()
    assert "not learnt ('aaBB')" in notes


def test_ordinary_case_variants_merge_with_a_note_whose_option_works(prepare, inputs):
    cells = {"sex": ["Male", "male", "MALE", "female"] * 10}
    merged = prepare(columns=cells)
    assert merged.columns[1].taken_for == "2 categories"
    assert "'MALE' and 'Male' and 'male' were read as one" in merged.notes[0]
    assert "`categorical=['sex']`" in merged.notes[0]
    apart = prepare(columns=cells, categorical=["sex"], drop=["x"])
    assert inputs(apart, "sex\nFEMALE\nMALE\nMale\nmale")[0] == np.eye(4).tolist()


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("yes", "yes.", True),
        ("New York", "New-York", True),
        (">50K", ">50K.", True),
        ("A", "A-", False),
        ("<5", ">5", False),
    ],
)
def test_categories_that_look_alike_get_a_note(first, second, are_alike, column, prepare):
    problem = prepare(columns={column: [first, second, "other"] * 10})
    note = f"{first!r} and {second!r} differ only in case, spaces or punctuation"
    assert [note in text for text in problem.notes] == [True] * are_alike


def test_a_kept_date_is_a_number_of_days(prepare, inputs):
    ready = prepare(columns={"day": DAYS}, keep=["day"], drop=["x"], scale=False)
    assert inputs(ready, "day\n1970-01-03 12:00:00\n1969-12-31")[0] == [[2.5], [-1]]


def test_the_rarest_categories_share_no_input(prepare, monkeypatch):
    monkeypatch.setattr(columns, "MAX_CATEGORIES", 2)
    ready = prepare(columns={"a": list("zzzzbbbbc") * 9})
    assert ready.schema.codings[1].categories == ["b", "z"]


@pytest.mark.parametrize("count", [1, 20])
def test_a_stray_word_is_refused_however_often_it_occurs(count, prepare):
    cells = {"a": [*NOISE[:40], *["lost"] * count]}
    with pytest.raises(ValueError, match=r"line 42, column 'a': 'lost' is not .*gap=\['lost'\]"):
        prepare(columns=cells)
    assert prepare(columns=cells, gap=["lost"]).columns[1] == ("a", "number", count)


def test_a_number_can_mark_a_missing_value(prepare):
    assert prepare(columns={"a": [-999, *NOISE[:9]]}, gap=["-999"]).columns[1].filled == 1
    cells = ["-999.0", "NA", "-999", *NOISE[:9]]
    assert prepare(columns={"a": cells}, gap=["-999"]).columns[1].filled == 3


@pytest.mark.parametrize(
    ("y", "classes", "rows"),
    [
        (["+1", "-1", "1.0"] * 4, ["-1", "+1"], 12),
        ([10, 2, 1] * 4, ["1", "2", "10"], 12),
        ([*range(15)] * 4, list(map(str, range(15))), 60),
        (["3.1", "3.10", "3.2"] * 4, ["3.1", "3.10", "3.2"], 12),
        (["007", "7", "8"] * 4, ["007", "7", "8"], 12),
        ([2**53, 2**53 + 1] * 6, [str(2**53), str(2**53 + 1)], 12),
        ([f"{i:03}" for i in range(30)] * 3, [f"{i:03}" for i in range(30)], 90),
        (["NA", "1", "2"] * 4, ["1", "2"], 8),
        (["NA", "yes", "no"] * 4, ["no", "yes"], 8),
        (["NA", "?", *["male", "female"] * 5], ["female", "male"], 10),
        (["NA", "NA", *["EU", "AS"] * 5], ["AS", "EU", "NA"], 12),
        (["NA", "None", "Some"] * 4, ["NA", "None", "Some"], 12),
        (range(12), None, 12),
        ([0.5, 1.5, 2.5] * 4, None, 12),
        ([*NOISE[:20], "NA", "2.5", "2.50"], None, 22),
        ([f"${price:,}" for price in range(149_000, 190_000, 1000)] * 4, None, 164),
        ((40 + 6 * NOISE).astype(int), None, 600),
    ],
)
def test_the_task_follows_the_target(y, classes, rows, prepare):
    ready = prepare(columns={"y": y})
    assert (ready.schema.labels, len(ready.train[1]) + len(ready.test[1])) == (classes, rows)
    assert ready.schema.task == ("classification" if classes else "regression")


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([*range(20), "lost"] * 2, "line 22, column 'y': 'lost' is not a number"),
        (["yes", "Yes", "no"] * 4, "only in case"),
        ([*range(18, 54)] * 8, "36 whole values from 18 to 53"),
        ([*range(60)] * 3, "60 whole values"),
        ([*range(300)] * 2, "300 whole values"),
        ([f"{i}kg" for i in range(30)] * 2, "text with 30 values"),
    ],
)
def test_a_doubtful_target_needs_the_option(y, message, prepare):
    with pytest.raises(ValueError, match=f"{message}.*task='classification'"):
        prepare(columns={"y": y})
    assert len(prepare(columns={"y": y}, task="classification").schema.labels) == len(set(y))


def test_the_test_files_labels_match_by_value_unless_that_is_unsafe(prepare):
    assert prepare(columns={"y": [1, 2] * 4}, test="x,y\n0,2.000\n0,1.0\n0,").test[1].tolist() == [
        1,
        0,
    ]
    with pytest.raises(ValueError, match=r"line 2: the training file lacks the label\(s\) '07'"):
        prepare(columns={"y": ["007", "7"] * 4}, test="x,y\n0,07")


def test_a_table_of_words_shows_whether_it_has_a_header(prepare):
    body = "low,small,no\nhigh,big,yes\nlow,big,no\n" * 4
    assert prepare(body).schema.names is None
    assert prepare("price,size,buy\n" + body).schema.names == ["price", "size", "buy"]
    assert prepare("5more,no\n2,yes\n3,no\n4,no\n" * 5).schema.names is None
    with pytest.raises(ValueError, match="could be names or data"):
        prepare("low,size,buy\n" + body)


def test_a_second_file_is_read_by_what_the_first_showed(prepare, inputs):
    ready = prepare("x;y\n" + "1,5;a\n2,5;b\n" * 4, scale=False)
    for text in ("x\n1,25\n1,5", "1,25\n1,5", "2024;X\n7;1,250\n8;1,500", "x,z\n1.25,1\n1.5,2"):
        x, notes = inputs(ready, text)
        assert (x, bool(notes)) == ([[1.25], [1.5]], "x" not in text.lower())


def test_an_exported_index_never_stands_in_for_a_feature(prepare, inputs):
    ready = prepare("1.5,2,a\n2.5,7,b\n" * 4, scale=False)
    assert inputs(ready, ",p,q\n0,3.5,4\n1,5.5,6")[0] == [[3.5, 4], [5.5, 6]]


def test_early_stopping_holds_out_training_rows_only(prepare):
    ready = prepare(columns={"y": NOISE[::-1][:100]})
    settings = TrainingSettings().fit_arguments(ready)
    parts = [settings[part][0].ravel().tolist() for part in ("data", "validation")]
    assert sorted(parts[0] + parts[1]) == sorted(ready.train[0].ravel().tolist())
    assert (len(parts[1]), bool(settings["patience"])) == (12, True)
    for each in (TrainingSettings(epochs=9), TrainingSettings(patience=0)):
        assert each.fit_arguments(ready)["validation"] is None


@pytest.mark.parametrize(
    ("name", "target", "rows", "features"),
    [
        ("penguins.csv", "species", 344, range(1, 8)),
        ("penguins.csv", "sex", 333, [0, 1, 2, 3, 4, 5, 7]),
        ("glass.data", None, 214, range(1, 10)),
        ("seeds_dataset.txt", None, 210, range(7)),
    ],
)
def test_public_tables_as_published(name, target, rows, features):
    path = Path(os.environ.get("NNLAB_DATA", "no such folder")) / "tables" / name
    if not path.is_file():
        pytest.skip(f"needs $NNLAB_DATA/tables/{name}")
    ready = from_file(path, TableOptions(target=target))
    assert (len(ready.train[0]) + len(ready.test[0]), ready.schema.features) == (rows, [*features])
    assert ready.schema.task == "classification"


@pytest.mark.parametrize("words", [["low", "lost", "n.d."] * 9, [f"({i}.5)" for i in range(20)]])
def test_measurements_with_many_strays_are_refused_and_not_left_out(words, prepare):
    with pytest.raises(ValueError, match=r"line 62, column 'a': .* is not a number"):
        prepare(columns={"a": [*NOISE[:60], *words]})


def test_files_joined_end_to_end_lose_only_the_second_header(prepare):
    part = pd.DataFrame({"a": NOISE[:20], "y": ["u", "v"] * 10}).to_csv(index=False)
    problem = prepare(part * 2)
    assert (problem.schema.labels, len(problem.train[0]) + len(problem.test[0])) == (["u", "v"], 40)
    assert problem.notes == ["skipped as a repeat of the header: line 22"]


def test_a_letter_is_the_same_however_unicode_spells_it(prepare, inputs):
    towns = ["Zürich", "Bern", "Zu\u0308rich", "Ｂｅｒｎ"] * 15
    problem = prepare(columns={"café": towns})
    assert len(problem.schema.codings[1].categories) == 2
    (first, second), notes = inputs(problem, "cafe\u0301,x\nZu\u0308rich,0\nZÜRICH,0\n")
    assert (first, notes) == (second, "")
    with pytest.raises(ValueError, match="Unicode form"):
        prepare(columns={"y": towns})


@pytest.mark.parametrize("header", ["café", "CAFÉ", "cafe\u0301", "ｃａｆé"])
def test_a_lone_column_keeps_its_spaces_however_its_name_is_spelt(header, prepare, inputs):
    problem = prepare("café,y\n" + "flat white,0\nlong black,1\n" * 20)
    rows, notes = inputs(problem, f"{header}\nflat white\nlong black\nlong black\n")
    assert rows[0] != rows[1] == rows[2]
    assert notes == ""


@pytest.mark.parametrize(("dtype", "marker"), [("int16", -999), ("float32", -99.9)])
def test_a_number_can_mark_a_missing_value_in_an_array(dtype, marker, tmp_path):
    x = np.array([marker, 1, 2, 2, 1, 3, 1, 2, 3, 3], dtype)
    np.savez(tmp_path / "t.npz", x=x[:, None], y=np.arange(10) % 2)
    problem = from_file(tmp_path / "t.npz", TableOptions(gap=[str(marker)]))
    assert problem.columns[0].filled == 1
    assert 1 < problem.x_scaling.mean[0] < 3
