"""Files and flags that are easy to misread: each gives the right values, or a message that names the cause."""

import bz2
import gzip
import io
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpukde
from gpukde.cli import main as cli
from tests.test_against_r import FAITHFUL, PIMA
from tests.test_files import CLEAN, EXPECTED, lines, run

__all__ = ["run"]

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


def points_of(run, words):
    """The numbers that the command reads."""
    run(f"evaluate {words} --bw 1 --at-points -o read.npz")
    with np.load("read.npz") as arrays:
        assert "allow_pickle" not in arrays
        return arrays["locations"].squeeze().tolist()


def write_parts(parts, **options):
    for name, columns in parts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), name, **options)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_not_at_all(run, suffix):
    path, text = Path(f"u.csv.{suffix}"), CLEAN.encode()
    first, second = PACKERS[suffix](text[:999]), PACKERS[suffix](text[999:])
    path.write_bytes(first + second)
    np.testing.assert_allclose(run(f"evaluate {path} --at-points").table.density, EXPECTED)
    long = PACKERS[suffix](lines(*map(str, range(100_000))).encode())
    for damaged in (long[: len(long) // 2], long[:-1], first + second[:9], first + b"?" + second[1:], text):
        path.write_bytes(damaged)
        assert f"{path} is not a whole" in run(f"evaluate {path}", 1).err
        assert f"{path} is not a whole" in run(f"evaluate f.csv --at {path}", 1).err


def test_other_compressed_files(run):
    np.save(stream := io.BytesIO(), [1.5, 2.5])
    Path("u.npy.gz").write_bytes(gzip.compress(stream.getvalue()))
    assert points_of(run, "u.npy.gz") == [1.5, 2.5]
    for name in ("u.tar.gz", "u.csv.xz"):
        Path(name).write_bytes(gzip.compress(CLEAN.encode()))
        assert "not a kind of file that gpukde reads" in run(f"evaluate {name}", 1).err
    for pack in (PACKERS["gz"], PACKERS["zst"]):
        Path("u.csv").write_bytes(pack(CLEAN.encode())[:600])
        assert "If it is compressed, unpack it" in run("evaluate u.csv", 1).err


def test_a_damaged_parquet_part_is_named(run):
    parts = {f"t/{k}.parquet": {"x": [1.5, 2.5]} for k in range(3)}
    write_parts(parts, compression=None, write_statistics=False, write_page_checksum=True)
    whole = Path("t/1.parquet").read_bytes()
    for damaged in (b"", whole[:-20], whole.replace(np.float64(1.5).tobytes(), np.float64(9).tobytes())):
        Path("t/1.parquet").write_bytes(damaged)
        assert "t/1.parquet is not a whole Parquet file" in run("evaluate t", 1).err


@pytest.mark.parametrize("files", ["a.parquet b.parquet", "a.csv b.csv", "a.csv b.parquet", "t"])
def test_names_that_differ_only_in_letter_case(run, files):
    a = {"x": [1, 2], "X": [10, 20], "w": [1, 1], "W": [1, 3], "g": ["p", "p"], "G": ["q", "r"]}
    b = {"G": ["r"], "g": ["p"], "W": [2], "w": [1], "X": [30], "x": [3]}
    write_parts({"a.parquet": a, "b.parquet": b, "t/a.parquet": a, "t/b.parquet": b})
    pd.DataFrame(a).to_csv("a.csv", index=False)
    pd.DataFrame(b).to_csv("b.csv", index=False)
    assert points_of(run, f"{files} -c X,x") == [[10, 1], [20, 2], [30, 3]]
    table = run(f"evaluate {files} -c X --weights W --by G --bw 9 --at-points").table
    assert (list(table), table.X.tolist()) == ([*a, "density"], [10, 20, 30])
    np.testing.assert_allclose(table.density[1:], gpukde.evaluate([20, 30], [20, 30], 9, weights=[3, 2]))


def test_no_column_stands_in_for_another(run):
    write_parts({"t/a.parquet": {"x": [1, 2], "X": [10, 20]}, "t/b.parquet": {"x": [3]}})
    assert "t/b.parquet: row 1, column 'X' is missing" in run("evaluate t -c X", 1).err
    assert "b.parquet has no column 'X'" in run("evaluate t/a.parquet t/b.parquet -c X", 1).err
    assert "b.parquet has no column 'X'" in run("evaluate t/a.parquet --bw 1 --at t/b.parquet", 1).err
    write_parts({"a.parquet": {"0": [1, 2], "2": [3, 4]}, "b.parquet": {"0": [5], "1": [6]}})
    assert "b.parquet has no column '2'" in run("evaluate a.parquet b.parquet -c 2", 1).err


def test_a_name_that_repeats(run):
    Path("u.csv").write_text(lines("v,v", "1,10", "2,20"))
    pq.write_table(pa.table([[1, 2], [10, 20]], ["v", "v"]), "u.parquet")
    for name in ("u.csv", "u.parquet"):
        assert "'v' may be column 1 ('v') or 2 ('v')" in run(f"evaluate {name} -c v", 1).err
        assert points_of(run, f"{name} {name} -c 2") == [10, 20, 10, 20]


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (pa.array([1700000001]), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([0.5], pa.float32()), pa.array([16777217], pa.int32()), pa.float64()),
        (pa.array([3], pa.int8()), pa.array([2**40 + 1]), pa.int64()),
        (pa.array([Decimal("1700000000.3")]), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([" +1700000001.5"]).dictionary_encode(), pa.array([2]), pa.string()),
    ],
)
def test_parts_of_different_types_stay_exact(run, first, second, kind):
    write_parts({"t/a.parquet": {"x": first}, "t/b.parquet": {"x": second}})
    exact = [float(cells[0].as_py()) for cells in (first, second)]
    for files in ("t", "t/a.parquet t/b.parquet"):
        assert points_of(run, files) == exact
        run(f"evaluate {files} --bw 1 --at-points -o o.parquet")
        written = pq.read_table("o.parquet")["x"]
        assert (written.type, list(map(float, written.to_pylist()))) == (kind, exact)


def test_an_identifier_is_not_rounded(run):
    write_parts({"t/a.parquet": {"x": [1], "id": [2**60 + 1]}, "t/b.parquet": {"x": [2], "id": [0.5]}})
    assert points_of(run, "t -c x") == [1, 2]
    assert "column 'id' has different types" in run("evaluate t -c x --at-points -o o.parquet", 1).err


def test_one_label_in_files_of_different_types_is_one_group(run):
    write_parts({"a.parquet": {"x": [1, 2], "g": [7, 10]}, "b.parquet": {"x": [3], "g": [7.0]}})
    Path("c.csv").write_text(lines("x,g", "5,7"))
    table = run("evaluate a.parquet b.parquet c.csv --by g --bw 1 --grid 2:2:1").table
    assert table.g.tolist() == [7, 10]
    assert table.density[0] == pytest.approx(gpukde.evaluate([1, 3, 5], 2, 1))


def test_subfolders_keep_their_labels(run):
    folders = ["month=2020_01/n=10/city=a%2Fb", "month=2020_02/n=9/city=__HIVE_DEFAULT_PARTITION__"]
    write_parts({f"t/{folder}/0.parquet": {"x": [1]} for folder in folders})
    run("evaluate t -c x --bw 1 --at-points -o o.parquet")
    assert pq.read_table("o.parquet", columns=["month", "n", "city"]).to_pydict() == {
        "month": ["2020_01", "2020_02"],
        "n": [10, 9],
        "city": ["a/b", None],
    }
    assert "holds '2020_01', which is not a number" in run("evaluate t -c month", 1).err


def test_columns_of_any_type_are_kept_and_make_groups(run):
    columns = {
        "bytes": pa.array([b"\xff", b"b"], pa.large_binary()),
        "half": np.array([1.5, 2], np.float16),
        "list": [[1], [2, 3]],
        "s": [{"a": 1}, {"a": 2}],
        "s.a": [5, 6],
        "wait": pa.array([1, 2], pa.duration("s")),
    }
    write_parts({"u.parquet": columns})
    assert points_of(run, "u.parquet -c s.a,half") == [[5, 1.5], [6, 2]]
    table = run(f"evaluate u.parquet -c s.a --by {','.join(columns)} --bw 1 --at-points").table
    assert table.iloc[0].tolist() == ["b'\\xff'", 1.5, "[1]", "{'a': 1}", 5, 1, pytest.approx(0.398942, 1e-5)]


@pytest.mark.parametrize(
    "rows",
    [
        ["6  66.5\t2.1\t0.12", "7  68.5\t2.3\t0.14"],
        ["6  66.5\t2.1\t0.12", "7\t68.5 2.3\t0.14"],
        ["a 66.5\t2.1\t0.12", "b 68.5\t2.3\t0.14"],
        ["id age\tv\tw", "6  66.5\t2.1\t0.12", "7  68.5\t2.3\t0.14"],
        ["id\tage\tv\tw", "6  66.5\t2.1\t0.12", "7  68.5\t2.3\t0.14"],
        ["6\t66.5\t2.1\t0.12", "7  68.5\t2.3\t0.14"],
    ],
)
def test_rows_with_both_spaces_and_tabs(run, rows):
    Path("u.txt").write_text(lines(*rows))
    assert "--sep space" in run("evaluate u.txt -c 3", 1).err
    assert points_of(run, "u.txt -c 3 --sep space") == [2.1, 2.3]


@pytest.mark.parametrize(
    ("header", "words"),
    [(["room\tv"], "-c 2"), (["the room\tv"], "-c v"), ([], "-c 2 --sep tab")],
)
def test_spaces_inside_a_cell_are_no_separator(run, header, words):
    Path("u.tsv").write_text(lines(*header, "Room 12\t2.1", "Room 14\t2.3"))
    assert points_of(run, f"u.tsv {words}") == [2.1, 2.3]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["x", '"1,118"', '"2,535"', '"990"'], ""),
        (['"1,118"', '"535"', '"990"'], ""),
        (["x", "1,118", "2,535", "990"], ""),
        (["1,118", "2,535", "990"], ""),
        (["x;y", "1,118;1.5", "990;2"], ""),
        (["x;y", "1,118,5.0;1", "990;2"], ""),
        (["x;y", "1.11,5;1", "990;2"], "--decimal ,"),
    ],
)
def test_thousands_separators_are_named(run, rows, words):
    Path("u.csv").write_text(lines(*rows))
    assert "thousands separators" in run(f"evaluate u.csv {words}", 1).err


@pytest.mark.parametrize("cell", ["2020_01", "1_0.5", "1e1_0", "+-1", "0x10"])
def test_what_only_looks_like_a_number(run, cell):
    Path("u.csv").write_text(lines("x,y", "1,1", f"{cell},2"))
    Path("u.txt").write_text(lines("x y", "1 1", f"{cell} 2"))
    write_parts({"u.parquet": {"x": ["1", cell], "y": [1, 2]}})
    for words in ("u.csv", "u.txt", "u.txt --decimal ,", "u.parquet", "u.csv -c y --weights x"):
        assert f"row 2, column 'x' holds '{cell}', which is not a number" in run(f"evaluate {words}", 1).err
    run("evaluate u.csv -c y --at-points -o o.parquet")
    assert pq.read_table("o.parquet")["x"].to_pylist() == ["1", cell]


@pytest.mark.parametrize("by", ["--by type --by old", "--by type,old", "--by type --by OLD,type"])
def test_groups_by_several_columns(run, by):
    frame = PIMA[["glu", "type"]].assign(old=np.where(PIMA.age > 40, 10, 9))
    frame = frame[(frame.type == "Yes") | (frame.old == 9)].reset_index(drop=True)
    frame.to_csv("p.csv", index=False)
    table, rows = (run(f"evaluate p.csv {by} {where}").table for where in ("--grid 80:160:3", "--at-points"))
    assert list(table) == ["type", "old", "glu", "density"]
    assert table[["type", "old"]][::3].to_numpy().tolist() == [["No", 9], ["Yes", 9], ["Yes", 10]]
    for (kind, old), group in frame.groupby(["type", "old"]):
        found = table[(table.type == kind) & (table.old == old)]
        np.testing.assert_allclose(found.density, gpukde.evaluate(group.glu, found.glu), 2e-5)
        np.testing.assert_allclose(rows.density[group.index], gpukde.evaluate(group.glu, group.glu), 2e-5)


def test_several_group_columns_in_every_output(run):
    Path("u.csv").write_text(lines('x,a,"b,c"', "1,p,q", "2,p,r", "3,p,", "4,p,r"))
    Path("at.csv").write_text(lines("x", "2"))
    words = "evaluate u.csv --by a --by b,c --bw 1 --at at.csv"
    assert "row 3, column 'b,c' is missing" in run(words, 1).err
    words += " --nan-policy omit"
    assert run(words).table.to_numpy().tolist() == [
        ["p", "q", 2, pytest.approx(0.241971, 1e-5)],
        ["p", "r", 2, pytest.approx(0.226467, 1e-5)],
    ]
    run(f"{words} -o o.npz --plot o.svg")
    with np.load("o.npz") as arrays:
        assert arrays["labels"].tolist() == [["p", "q"], ["p", "r"]]
    assert "p, r" in Path("o.svg").read_text()


def test_a_flag_for_each_column_may_be_repeated(run):
    once = "-c waiting,eruptions --grid 50:80:2,-1:4:3 --bounds :,-1:6 --period 60,none --radius 9,2"
    twice = "-c waiting -c eruptions --grid 50:80:2 --grid -1:4:3 --bounds : --bounds -1:6"
    twice += " --period 60 --period none --radius 9 --radius 2 --kernel biweight"
    assert run(f"evaluate f.csv {twice} --kernel biweight").text == run(f"evaluate f.csv {once} --kernel biweight").text


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --bw-factors a --bw-factors b",
        "evaluate --at a.csv --at b.csv",
        "evaluate -o a.csv --output b.csv",
        "evaluate --bw 1 --bw 2",
        "evaluate --nan-policy raise --nan-policy omit",
        "bandwidth --selector sj --selector isj",
        "demo -n 20 -n 30",
    ],
)
def test_any_other_flag_takes_one_value(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    assert "takes one value, and was given twice" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["year=2020", "waiting=7", "c0=1", "a[1]", "*?", "~", "a\\[b]", "caf\udce9"])
def test_the_path_of_a_file_means_nothing(run, folder):
    for name, frame in {folder: FAITHFUL, "a1": FAITHFUL[:9]}.items():
        os.mkdir(name)
        Path(name, "u.csv").write_text(frame.to_csv(index=False))
        Path(name, "u.txt").write_text(frame.to_csv(index=False, sep=" "))
        Path(name, "u.parquet").write_bytes(frame.to_parquet(index=False))
    for name in (f"{folder}/u.csv", f"{folder}/u.txt", f"{folder}/u.parquet", folder):
        table = run(["evaluate", name, "--at-points"]).table
        assert list(table) == ["eruptions", "waiting", "density"]
        np.testing.assert_allclose(table.density, EXPECTED)
