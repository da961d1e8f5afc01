"""Numbers, dates, encodings and workbooks as people save them."""

import datetime
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from gpukde.cli import main as cli
from gpukde.cli.spellings import calendars, narrow
from tests.test_files import EXPECTED, FAITHFUL, HEADER, ROWS, lines, run
from tests.test_misread_files import points_of

__all__ = ["run"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("gpukde.cli.text._BLOCK", 1000)


@pytest.mark.parametrize(
    ("rows", "words", "expected"),
    [
        (["x;y", "1,5;2,5", "2;3"], "", [1.5, 2]),
        (["x;y", "2.124,30;1", "-1.000;2"], "", [2124.3, -1000]),
        (["x,y", '"1,118.5",1', '"2,535",2'], "", [1118.5, 2535]),
        (["x,y", '"1,118",1.5', "990,2"], "", [1118, 990]),
        (["x,y", '"1,5",1', "990,2"], "", [1.5, 990]),
        (["x;y", "1,118;1,5", "990;2"], "", [1.118, 990]),
        (["x;y", "1.118;1", "990;2"], "", [1.118, 990]),
        (["x,y", '1.118,"1,2"', "990,2"], "", [1.118, 990]),
        (["x;y", "1.118;1", "990;2"], "--decimal ,", [1118, 990]),
        (["x", '"1,118"', "990"], "--decimal .", [1118, 990]),
        (["x", "1,118", "990"], "--decimal ,", [1.118, 990]),
        (["x", "1,5", "2", "NA", "-3,25"], "--nan-policy omit", pytest.approx([1.5, 2, np.nan, -3.25], nan_ok=True)),
        (["x", "7,75", "2,05"], "", [7.75, 2.05]),
        (["x;y", "1,118,000;1", "1,18,000;2"], "", [1118000, 118000]),
        (["x;y", "1'118;1", "1\u2019118.5;2"], "", [1118, 1118.5]),
        (["x;y", "1 118;1", "1\u202f118,5;2"], "", [1118, 1118.5]),
        (["x;y", "\u22121,5E-1;1", "+,5;2"], "", [-0.15, 0.5]),
    ],
)
def test_decimal_marks_and_thousands(run, rows, words, expected):
    Path("u.csv").write_text(lines(*rows), "utf-8")
    assert points_of(run, f"u.csv -c x {words}") == expected


@pytest.mark.parametrize(("y", "x", "words"), [("1,5", 1118, "thousands separators"), ("1", 1.118, "decimal points")])
def test_points_that_a_column_leaves_open_are_reported(run, y, x, words):
    Path("u.csv").write_text(lines("x;y", f"1.118;{y}", "990;2"))
    assert points_of(run, "u.csv -c x") == [x, 990]
    assert f"read as {words}" in run("evaluate u.csv -c x --bw 1 --grid 2").err
    assert not run("evaluate u.csv -c x --bw 1 --grid 2 --decimal .").err


@pytest.mark.parametrize(
    ("rows", "words", "expected", "reading"),
    [
        (["1,5", "2,7"], "", [[1, 5], [2, 7]], "two"),
        (["# counts", "1,5", "2,7"], "", [[1, 5], [2, 7]], "two"),
        (["x", "1,5", "2,7"], "", [1.5, 2.7], "one column"),
        (["1,5", "2,7"], "--sep ,", [[1, 5], [2, 7]], None),
        (["1,5", "2,7"], "--decimal ,", [1.5, 2.7], None),
        (["1,5", "2,-7"], "", [[1, 5], [2, -7]], None),
        (["# x,y", "1,5", "2,7"], "", [[1, 5], [2, 7]], None),
        (["x", "1,5", "2"], "", [1.5, 2], None),
    ],
)
def test_one_comma_between_digits_is_reported(run, rows, words, expected, reading):
    Path("u.csv").write_text(lines(*rows))
    assert points_of(run, f"u.csv {words}") == expected
    err = run(f"evaluate u.csv {words} --bw 1 --grid 2").err
    assert re.search(f"'1,5' are read as {reading}.*--decimal ,.*--sep ,", err) if reading else not err


@pytest.mark.parametrize(
    ("rows", "words", "expected"),
    [
        (["#,x", "1,5", "2,6"], "", {"#": [1, 2], "x": [5, 6]}),
        (["# of eggs,x", "1,5", "2,6"], "", {"# of eggs": [1, 2], "x": [5, 6]}),
        (["# by R", '"#";"x"', "1;5", "2;6"], "", {"#": [1, 2], "x": [5, 6]}),
        (["#;body mass;ids", "1;5;1, 2", "2;6;3, 4, 5"], "-c 2", {"body mass": [5, 6]}),
        (["# some data", "5", "6"], "", {"x": [5, 6]}),
        (['"mass\n(kg)",x', "1,5", "2,6"], "", {"mass\n(kg)": [1, 2], "x": [5, 6]}),
        (["id,x,y", "# a,1,n/k", "# b,NA,NA", "c,2,3"], "-c x --nan-policy omit", {"x": [1, np.nan, 2]}),
        (["a,", "b,NA", "c,1"], "-c 2 --nan-policy omit", {"x1": [np.nan, np.nan, 1]}),
        (["a,1,-", "b,2,5", "c,3,6"], "-c 2", {"x1": [1, 2, 3]}),
        (["place,1/22/2020", "a,5", "b,6"], "-c 2", {"1/22/2020": [5, 6]}),
        (["GDP", "", "land,2019,2020", "a,1.5,5"], "-c 2020 --header", {"2020": [5]}),
        (["Year,2020,", ",,", "id,x,y", "a,1,5"], "-c x", {"x": [1]}),
        (["room no,x", "101 2,5", "103 4,6"], "-c x", {"x": [5, 6]}),
        (["x y", *["NA NA"] * 250, "1 5"], "-c y --nan-policy omit", {"y": [np.nan] * 250 + [5]}),
        (["# seed = 1", "id x y", "a 1 5", "# step = 2", "b 2 6"], "-c y", {"y": [5, 6]}),
        (["Run, 5", "", "id|x", "New York|1", "Lima|2"], "-c x", {"x": [1, 2]}),
        (["# seed = 4", "1; 5; 2.5", "2; 6; 3.5"], "-c 2", {"x1": [5, 6]}),
        (["id\tx", "# fine, ok", "a\t1,5", "b\t2,5"], "-c 2", {"x": [1.5, 2.5]}),
        (["x;note", '1,5;"two\nlines"', '2,5;"3\n4"', '3,5;"5\n6"'], "-c 1", {"x": [1.5, 2.5, 3.5]}),
        (["y id x", "1 a 5", "#N/A b 6"], "-c x", {"x": [5, 6]}),
        (["1\t5\t", "2\t6\t"], "", {"x0": [1, 2], "x1": [5, 6]}),
        (["3 Jan 2020\t5", "4 Jan 2020\t6"], "-c 2", {"x1": [5, 6]}),
        (["2020,01", "2020,12"], "", {"x0": [2020, 2020], "x1": [1, 12]}),
        (["t,x", "01.02.1970,5"], "-c t --date-order mdy", {"t": [1]}),
        (["t,x", "Jan 2 1970,5"], "-c t --date-order dmy", {"t": [1]}),
    ],
)
def test_names_and_first_rows_are_told_apart(run, rows, words, expected):
    Path("u.csv").write_text(lines(*rows))
    run(f"evaluate u.csv {words} --bw {'1d' if 't' in expected else 1} --at-points -o o.npz")
    with np.load("o.npz") as arrays:
        np.testing.assert_equal(dict(zip(arrays["columns"], arrays["locations"].T, strict=True)), expected)


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ("7", "2,5", [7, 2.5]),
        ("1,118", "2,5", [1.118, 2.5]),
        ("1,118", "2.5", [1118, 2.5]),
        ("1.118", "1,000.5", [1.118, 1000.5]),
        ("1.118", "2,5", "ambiguous.*--decimal"),
        ("1.5", "2,5", "row 901, column 'x' holds '2,5'.*--decimal"),
    ],
)
def test_a_clue_that_comes_late(run, small_blocks, early, late, expected):
    Path("u.csv").write_text(lines("x;y", *[f"{early};1"] * 900, f"{late};1", *[f"{early};1"] * 900))
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            raise ValueError(run("evaluate u.csv -c x", 1).err)
    else:
        assert points_of(run, "u.csv -c x") == [expected[0]] * 900 + [expected[1]] + [expected[0]] * 900


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2020-02-29T13:05:07.123456789", "2020-02-29T13:05:07.123456789"),
        ("1556-01-23", "1556-01-23"),
        ("2020/2/29 1:05 PM", "2020-02-29T13:05"),
        ("2/29/2020, 12:05:07 am", "2020-02-29T00:05:07"),
        ("01.02.2020 24:00", "2020-02-02"),
        ("29-FEB-2020 13:05:07,25", "2020-02-29T13:05:07.25"),
        ("Mon, 3 Feb 2020 01:00:00 GMT", "2020-02-03T01:00"),
        ("Monday, Feb. 3rd, 2020 1:00\u202fPM", "2020-02-03T13:00"),
        ("Sept 3, 2020", "2020-09-03"),
        ("3 March 2020 01:00 GMT-0330", "2020-03-03T04:30"),
        ("2020-02-29 13:05:07 UTC", "2020-02-29T13:05:07"),
        ("2020-02-29T00:05+01:00", "2020-02-28T23:05"),
        *((cell, "NaT") for cell in ("2021-02-29", "13/13/2020", "3 Foo 2020", "2020-01-01 25:00", "1/31/20")),
    ],
)
def test_dates(cell, expected):
    cells = pa.array([cell, " NA"])
    (spelling,), _ = narrow(calendars(cell, None), [cells])
    values, wrong = spelling.read(cells)
    np.testing.assert_array_equal(values, np.array([expected, "NaT"], "M8"))
    assert wrong.tolist() == [expected == "NaT", False]


@pytest.mark.parametrize("codec", ["cp1252", "utf-16", "utf-32-be", "utf-8-sig", "gb18030", "iso8859_15"])
def test_any_encoding(run, codec):
    label = "5 \u20ac" if codec == "iso8859_15" else "l\u2019\u20ac"
    Path("u.csv").write_bytes(lines("x,g", f"1,{label}", f"2,{label}").encode(codec))
    assert run(f"evaluate u.csv --by g --bw 1 --grid 2 --encoding {codec}").table.g.tolist() == [label] * 2
    assert codec == "utf-8-sig" or "--encoding" in run("evaluate u.csv --by g", 1).err


def test_a_wrong_encoding_is_named(run, small_blocks, capfd):
    Path("u.csv").write_bytes(lines("x,g", *["1,a"] * 900, "2,\u20ac").encode("cp1252"))
    assert re.search(r"not UTF-8 text, as in .*2,\\x80.*--encoding", run("evaluate u.csv -c x", 1).err)
    assert "is not UTF-16 text" in run("evaluate u.csv --encoding utf-16", 1).err
    with pytest.raises(SystemExit):
        cli.main(["evaluate", "--encoding", "zip"])
    assert "'zip' is not an encoding" in capfd.readouterr().err


def test_a_workbook(run):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Geyser")
    sheet["B2"] = "Old Faithful"
    for row in [[], [*FAITHFUL, "note"], *FAITHFUL[:9].to_numpy().tolist(), [], *FAITHFUL[9:].to_numpy().tolist()]:
        sheet.append([None, *row])
    other = book.create_sheet("Other")
    for row in (["x", "y", "t", "ids"], [1.118, "#DIV/0!", datetime.date(2020, 1, 2), "1,2"], [2, 3, 'a\t"b"\nc']):
        other.append(row)
    book.save("u.xlsx")
    done = run("evaluate u.xlsx -c eruptions,waiting --at-points")
    np.testing.assert_allclose(done.table.density, EXPECTED, rtol=1e-12)
    assert "only 'Geyser' is read" in done.err
    table = run("evaluate u.xlsx --sheet other -c x --at-points").table
    assert (table.x.tolist(), table.t[1]) == ([1.118, 2], 'a\t"b"\nc')
    assert points_of(run, "u.xlsx --sheet other -c x --decimal ,") == [1.118, 2]
    assert "holds '#DIV/0!'" in run("evaluate u.xlsx --sheet Other -c y", 1).err
    assert "no sheet 'A'; it has 'Sheet', 'Geyser', 'Other'" in run("evaluate u.xlsx --sheet A", 1).err
    Path("u.xlsx").write_bytes(Path("u.xlsx").read_bytes()[:-99])
    assert "not a whole Excel workbook" in run("evaluate u.xlsx", 1).err


def test_two_of_very_many_columns(run):
    names = range(100_000)
    Path("u.csv").write_text(lines(",".join(map("c{}".format, names)), *(",".join([k] * len(names)) for k in "137")))
    assert points_of(run, "u.csv -c c5,c99999") == [[1, 1], [3, 3], [7, 7]]


def test_rows_that_may_be_no_data_are_reported(run):
    Path("u.csv").write_text(lines("Rows,272", "", "id," + HEADER, *(f"a,{row}" for row in ROWS), "Total,948,19284"))
    Path("v.csv").write_text(lines(HEADER, "# 1,2", *ROWS))
    assert "rows that start with '# ' are left out" in run("evaluate v.csv --grid 2").err
    done = run("evaluate u.csv -c waiting --at-points")
    assert (len(done.table), done.err.count("warning")) == (273, 2)
    assert "such as ['Rows', '272'] are taken for a title" in done.err
    assert "last row, 'Total,948,19284'" in done.err


def test_text_becomes_numbers_in_parquet_if_nothing_is_lost(run, small_blocks):
    Path("u.csv").write_text(lines("x,long,late,word", *[f"1,{2**60 + 1},1,1"] * 200, "2,0.5,0.5,None"))
    run("evaluate u.csv -c x --at-points -o o.parquet")
    assert pd.read_parquet("o.parquet").iloc[0, :4].tolist() == [1, str(2**60 + 1), 1.0, "1"]
    Path("u.csv").write_text(lines("x;n;id;big;none", "1,5;NA;07;12345678901234567890;", "2;-3;8;1;"))
    run("evaluate u.csv -c x --at-points -o o.parquet")
    table = pd.read_parquet("o.parquet", dtype_backend="pyarrow")
    assert [str(kind.pyarrow_dtype) for kind in table.dtypes] == ["double", "int64", *["string"] * 3, "double"]
    assert (table.x.tolist(), table.n[1], table.none.count()) == ([1.5, 2], -3, 0)


def test_messages_about_numpy_files(run):
    np.save("wide.npy", np.zeros((5, 100_000), np.int8))
    assert "100,000 columns, and the limit is 4096 dimensions. Is it transposed?" in run("evaluate wide.npy", 1).err
    whole = Path("wide.npy").read_bytes()
    for content, cause in ((whole[:-1], "is cut short"), (whole[:40], "is cut short"), (b"x,y\n1,2\n", "not a NumPy")):
        Path("u.npy").write_bytes(content)
        assert cause in run("evaluate u.npy", 1).err
