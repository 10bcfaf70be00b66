import gzip
import io
import struct

import numpy as np
import pytest

from nnlab.datasets import read_table
from nnlab.io import binary, delimited

CLEAN = "width,height,kind\n1.5,20,None\n-0.25,3e2,NA\n7,0.125,None\n"
BODY = CLEAN.partition("\n")[2]
X, Y = [[1.5, 20], [-0.25, 300], [7, 0.125]], ["None", "NA", "None"]


@pytest.fixture
def read(tmp_path):
    def read(content, *args, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, *args, **options)

    return read


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "the same with no header": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,c\n"1,5",20,None\n"-0,25",3e2,NA\n7,"0,125",None',
    "byte-order mark": "\ufeff" + BODY,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Sizes; measured in 2024\n\n" + CLEAN,
    "title padded by a spreadsheet": "Sizes,,\n,,\n" + CLEAN,
    "title and no header": "Sizes\n" + BODY,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "aligned": "width  height  kind\n  1.5      20  None\n-0.25     3e2    NA\n    7   0.125  None",
    "aligned, with a title": "Some sizes in 2024\n" + CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", " , "),
    "data rows end in a comma": "width,height,kind\n" + BODY.replace("\n", ",\n"),
    "aligned, with decimal commas": CLEAN.replace(",", "  ").replace(".", ","),
    "a title as wide as the table, with a number": "Report,2024,final\n" + CLEAN,
    "a row index": ",width,height,kind\n"
    + "".join(f"{i},{r}\n" for i, r in enumerate(BODY.split())),
    "NumPy's header": "# " + CLEAN.replace(",", " "),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same(name, read):
    table = read(SPELLINGS[name])
    assert (table.x.tolist(), table.y.tolist()) == (X, Y)


def test_gzip_and_choosing_columns(read):
    table = read(gzip.compress(CLEAN.encode()), "WIDTH", ["-1"], name="table.CSV.GZ")
    assert (table.x.tolist(), table.y.tolist()) == ([[20], [300], [0.125]], [1.5, -0.25, 7])
    assert read("a,b,c\n1,2,\n3,4,x\n5,6,", "b", "c").x.tolist() == [[1], [3], [5]]
    assert read("0,1,2,y\n4,5,6,a", header=1).x.tolist() == [[4, 5, 6]]
    assert read('a,b\n"1,234",x\n', decimal=",").x.tolist() == [[1.234]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("3e2", ""), "line 3, column 'height': the cell is empty.*--drop 'height'"),
        (CLEAN.replace("3e2", "tall"), "line 3, column 'height': 'tall' is not a number"),
        (CLEAN.replace("3e2", "1_000"), "line 3, column 'height'"),
        (CLEAN.replace("3e2", "NaN"), "line 3, column 'height': 'NaN' is not finite"),
        (CLEAN.replace("3e2", "1e999"), "not finite"),
        (CLEAN.replace(",NA", ""), "line 3: 2 cells.*'kind'"),
        (CLEAN.replace(",NA", ",NA,9"), "line 3: 4 cells"),
        (CLEAN.replace("\n7", "\n#7"), "line 4, column 'width'"),
        (CLEAN.replace(",NA", ',"NA'), "line 3: a quotation mark"),
        (CLEAN + CLEAN, "line 5, column 'width'"),
        (BODY.replace("20", "2O"), "line 1, column 1"),
        ("NA,NA,None\n" + BODY, "line 1, column 0"),
        ("1.5,20\n" + BODY, "line 1: 2 cells"),
        ("height,kind\n" + BODY, "line 1: 2 names above rows of 3"),
        ("a;b\n1,5;x\n1.234;y", "line 3.*decimal mark is ','"),
        ("a\tb\n1,234\tx\n12,345\ty", "line 2.*thousands separator.*--decimal"),
        ("a;b\n1.234;x\n12;y", "line 2.*thousands separator"),
        ("400,410,class\n" + "2,1,a\n1,3,b\n" * 4, "--header 1 or --header none"),
        ("5,,\n1,2,0\n3,4,1", "line 1: 1 cells"),
        ("#DIV/0!,a\n1,b\n2,a", "line 1, column 0"),
        ("0,1,2,y\n4,5,6,a", "--header 1 or --header none"),
        ("a,y\n1,2\n3,nan", "line 3, column 'y'"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("1\n2\n", "no features"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_nothing_is_dropped_or_changed_in_silence(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_come_back_exactly(seed, read):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((rng.integers(1, 300), rng.integers(2, 6))) * 10.0 ** rng.integers(
        -9, 9
    )
    separator = ",;\t |"[seed % 5]
    lines = [separator.join(map(repr, row)) for row in values.tolist()]
    header = [separator.join("abcdef"[: values.shape[1]])] * (seed % 2)
    text = "\n".join(["A title that runs to rather many words"] * (seed % 3) + header + lines)
    table = read(text.replace(".", ",") if separator in ";\t" else text)
    np.testing.assert_array_equal(np.c_[table.x, table.y], values)


@pytest.mark.parametrize("row", ["1,0,9", "1,5,2,0,"])
def test_a_ragged_row_is_refused_when_the_last_column_is_left_out(row, read):
    with pytest.raises(ValueError, match=r"line 3: . cells"):
        read(f"a,b,y,note\n1,2,3,p;q\n{row}\n4,5,6,p;q\n7,8,9,r;s", "y", ["note"])


def saved(save, *args, **arrays):
    save(buffer := io.BytesIO(), *args, **arrays)
    return buffer.getvalue()


def idx(shape, payload):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + bytes(payload)


def test_binary_formats(read, tmp_path):
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(idx([2], [3, 6]))
    table = np.asfortranarray([[1, 2, 3], [4, 5, 6]], ">f4")
    for found in (
        read(saved(np.save, table)),
        read(gzip.compress(saved(np.save, table)), name="a.npy.gz"),
        read(saved(np.savez_compressed, X=table[:, :2, None], y=table[:, 2])),
        read(saved(np.save, table[:, :2]), labels=tmp_path / "a-labels-idx1-ubyte"),
        read(idx([2, 1, 2], [1, 2, 4, 5]), name="a-images-idx3-ubyte"),
    ):
        assert (found.x.tolist(), found.y.tolist()) == ([[1, 2], [4, 5]], [3, 6])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx([60_000, 28, 28], [0] * 9), "promises 47,040,000 bytes, but it holds 9"),
        (idx([2**32 - 1] * 3, []), "limits"),
        (idx([1, 1, 2], [0, 0]), "--labels"),
        (saved(np.save, np.array([{}], object)), "pickled"),
        (saved(np.savez, x=np.array([{}], object)), "pickled"),
        (saved(np.save, np.ones((9, 9)))[:-8], "promises"),
        (saved(np.savez, a=[1], b=[2]), "needs x and y"),
        (saved(np.savez, x=[[1]], y=[1])[:-30], "damaged"),
        (saved(np.save, [[1, 2, 3], [4, np.nan, 6]]), "nan at row 1, column 1"),
    ],
    ids=range(9),
)
def test_bad_binary_files(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "sparse.csv").open("wb") as file:
        file.truncate(binary.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="4 GiB"):
        read_table(tmp_path / "sparse.csv")
    with pytest.raises(ValueError, match="line longer"):
        read("1" * (delimited.MAX_LINE + 1))
    with pytest.raises(ValueError, match="100,001 columns"):
        read("1," * delimited.MAX_COLUMNS + "1")
