"""The commands on files, as people save them. Most run in this process, and those about processes in their own."""

import gzip
import importlib.util
import io
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gpukde
from gpukde.cli import loading
from gpukde.cli import main as cli
from tests.test_against_r import DATA, FAITHFUL, PIMA

COMMAND = [sys.executable, "-m", "gpukde"]
CLEAN = (DATA / "faithful.csv").read_text()
HEADER, *ROWS = CLEAN.splitlines()
EXPECTED = gpukde.evaluate(FAITHFUL, FAITHFUL)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.csv").write_text(CLEAN)

    def run(words, status=0):
        found, (out, err) = cli.main(words.split() if isinstance(words, str) else words), capfd.readouterr()
        assert found == status, err
        assert status == 0 or (out == "" and err.count("\n") - err.count("gpukde: warning") == 1)
        return SimpleNamespace(text=out, err=err, table=pd.read_csv(io.StringIO(out)) if out else None)

    return run


def lines(*rows):
    return "\n".join(rows) + "\n"


NUMBERED = [f'"{k}",{row}' for k, row in enumerate(ROWS, 1)]
UNTIDY = {
    "semicolons": (CLEAN.replace(",", ";"), ""),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "spaces": (lines(*(" {:>12} {:>9}".format(*row.split(",")) for row in [HEADER, *ROWS])), ""),
    "savetxt": ("# " + CLEAN.replace(",", " "), "--columns eruptions,waiting"),
    "no header": (lines(*ROWS), ""),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), "--columns ERUPTIONS,Waiting"),
    "a title": (lines("Old Faithful", "", HEADER, *ROWS), ""),
    "a padded title": (lines("Old Faithful,", HEADER, *ROWS), "--skip 1"),
    "a padded title, no flag": (lines("Old Faithful,", ",", HEADER, *ROWS), "-c waiting,eruptions"),
    "a padded title, no header": (lines("Old Faithful,", *ROWS), ""),
    "a title, and a header in a comment": (lines("Old Faithful", "# " + HEADER, *ROWS), "-c eruptions,waiting"),
    "other separators in labels": (lines("id," + HEADER, *(f"1;2 3|{row[-1]},{row}" for row in ROWS)), "-c 2,3"),
    "a title with commas": (lines("Old Faithful, Yellowstone", "", HEADER, *ROWS), ""),
    "a separator's line": (lines("sep=:", HEADER, *ROWS).replace(",", ":"), ""),
    "a long separator": (CLEAN.replace(",", "::"), "--sep ::"),
    "bars": (CLEAN.replace(",", " | "), ""),
    "quotes and spaces": (lines(*('"{}", "{}"'.format(*row.split(",")) for row in [HEADER, *ROWS])), ""),
    "lines of spaces": (lines(" ", HEADER, *ROWS[:9], "  \t", *ROWS[9:], " "), ""),
    "mixed line ends": ("".join(row + ("\n", "\r\n", "\r")[k % 3] for k, row in enumerate([HEADER, *ROWS])), ""),
    "a sampler's comments": (
        lines(
            "# seed = 1",
            '# a,"b',
            HEADER,
            "# Step size, adapted",
            "# 0.9, 1.1",
            "#1, 2, 3",
            *ROWS[:9],
            "#",
            *ROWS[9:],
            "# 2 s,",
        ),
        "",
    ),
    "comments and spaces": (lines("# a b c", "#" + HEADER, *ROWS[:9], "# half way", *ROWS[9:]).replace(",", " "), ""),
    "a header in a comment": (lines("# by R", "# " + HEADER, *ROWS), "-c eruptions,waiting"),
    "labels with a mark": (lines("id," + HEADER, *(f"#a,{row}" for row in ROWS)), "-c eruptions,waiting"),
    "labels with a mark and a space": (lines("id," + HEADER, *(f"# a,{row}" for row in ROWS)), "-c 2,3"),
    "cells of several lines": (lines(HEADER + ",note", *(f'{row},"a\n\n# 1,2,3"' for row in ROWS)), "-c 1,2"),
    "no separator after the header": (lines(HEADER, *(f"{row}," for row in ROWS)), ""),
    "empty rows": (lines(HEADER, *ROWS[:9], "", ",", *ROWS[9:], ",", ""), ""),
    "write.csv": (lines('"","eruptions","waiting"', *NUMBERED), ""),
    "write.table": (lines('"eruptions" "waiting"', *NUMBERED).replace(",", " "), ""),
    "write.table with tabs": (lines('"eruptions","waiting"', *NUMBERED).replace(",", "\t"), ""),
    "a separator at the end": (CLEAN.replace("\n", ",\n"), ""),
    "default names": (lines("column0,column1", *ROWS), ""),
    "decimal commas and spaces": (lines(*ROWS).replace(",", " ").replace(".", ","), "--decimal ,"),
    "decimal commas, no header": (lines(*ROWS).replace(",", ";").replace(".", ","), "--decimal ,"),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "--decimal ,"),
}
UNTIDY |= {f"{name}, no flag": (text, "") for name, (text, words) in UNTIDY.items() if words == "--decimal ,"}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_give_the_clean_result(run, tmp_path, monkeypatch, name):
    text, options = UNTIDY[name]
    (tmp_path / "u [1]'.txt").write_text(text, "utf-8", newline="")
    (tmp_path / "u.txt.gz").write_bytes(gzip.compress(text.encode()))
    for file in ("u [1]'.txt", "u.txt.gz"):
        np.testing.assert_allclose(
            run(["evaluate", file, "--at-points", *options.split()]).table.density, EXPECTED, rtol=1e-12
        )
        monkeypatch.setattr("gpukde.cli.text._BLOCK", 500)


def test_as_a_process_from_standard_input():
    text, options = "\ufeffOld Faithful\r\n" + UNTIDY["windows"][0][1:], UNTIDY["windows"][1]
    done = subprocess.run(
        [*COMMAND, "evaluate", "-", "--at-points", *options.split()], input=text.encode(), capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    np.testing.assert_allclose(pd.read_csv(io.BytesIO(done.stdout)).density, EXPECTED, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("x;y", "1.5;1", "2.5;2", "3,6;3"), "row 3, column 'x' holds '3,6'.*--decimal"),
        (lines('"eruptions","waiting"', *NUMBERED[::2]), "R's row names"),
        (lines(HEADER, *ROWS, "stat,x,y", "mean,3,70", "sd,1,13"), "line 274 has more fields"),
        (lines(HEADER, *ROWS[:3], "x,y,z", *NUMBERED), "line 5 has more fields"),
        (lines("1,NA", *ROWS), "row 1, column 'x1' is missing"),
        (lines("1,2x", *ROWS), "may be names or data"),
        (lines("2019,2020", *ROWS), "may be names or data"),
        (lines("7,75", "2,05"), "may be one column or two.*--decimal ,.*--sep ,"),
        (lines(",x,y", "a,n/k,n/k", "b,1,2"), "row 1, column 'x' holds 'n/k'"),
        (lines("t,x", "2020-01-31 10:00 EST,1"), "save it with its whole date"),
        (lines("0,1", *ROWS), "may be names or data"),
        (lines("x", "1", "#DIV/0!", "5"), "row 2, column 'x' holds '#DIV/0!'"),
        (lines("#N/A", "1", "5"), "row 1, column 'x' is missing"),
        (lines("Old Faithful", *ROWS), "line 2 has more fields.*title, pass --skip"),
        (lines(HEADER, "min,min", *ROWS), "row 1, column 'eruptions' holds 'min'.*row of units"),
        (lines(HEADER, *ROWS, "Source: R"), "line 274 has fewer fields.*'Source: R'.*start it with #"),
        (lines(HEADER, "1,2", "#N/A,4", *ROWS), "row 2, column 'eruptions' is missing"),
        (lines("x,name", "1,a", '2,"b', "3,c", '4,"d', "5,e"), "line 3 opens a quote"),
        (lines("x,name", "1,a", '2,"b', "3,c"), "line 3 opens a quote"),
        (lines(HEADER, *ROWS * 200, "1.4,n/k"), "u.csv: row 54401, column 'waiting' holds 'n/k'"),
        (lines(HEADER, *ROWS * 200, "NA,3"), "u.csv: row 54401, column 'eruptions' is missing.*--nan-policy omit"),
        (lines(HEADER, *ROWS * 200, "1"), "line 54402 has fewer fields"),
        (lines(HEADER, "1,2", "3,4,5", *ROWS), "line 3 has more fields"),
        (lines("a b", "1 2", "3", "4 5"), "line 3 has fewer fields than the 2"),
        (lines(HEADER, "1,2", "#3,4", *ROWS), "holds '#3'"),
        (lines("x,n", "1,\xe9"), r"is not UTF-8 text, as in .*1,\\xe9"),
        (lines("x,y", "1,5", "2,5", "4,5"), "column 'y' of points is constant.*--bw"),
        (lines("x,y", "# 1, 2, 3"), "is empty"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_message_names_the_cause(run, tmp_path, text, message):
    (tmp_path / "u.csv").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=message):
        raise ValueError(run("evaluate u.csv -o out.csv", 1).err)
    assert sorted(os.listdir()) == ["f.csv", "u.csv"]


def test_a_late_fraction_in_a_column_of_whole_numbers(run, tmp_path):
    (tmp_path / "u.csv").write_text(lines("x", *["1"] * 50_000, "1000.4"))
    assert run("evaluate u.csv --bw 1 --grid 1000.4:1000.4:1 --no-normalize").table.density[0] == pytest.approx(
        0.398942, 1e-5
    )


def test_every_format_in(run, tmp_path):
    FAITHFUL[:100][["waiting", "eruptions"]].to_parquet("a.parquet")
    FAITHFUL[100:].rename(columns=str.upper).to_csv("b.tsv", sep="\t", index=False)
    np.save("c.npy", np.asfortranarray(FAITHFUL))
    np.save("d.npy", FAITHFUL.to_records(index=False))
    FAITHFUL.assign(long=FAITHFUL.eruptions > 3).to_parquet("folder", partition_cols=["long"], index=False)
    grid = gpukde.Grid([2, 3, 4], [50, 80])
    for files in (
        "a.parquet b.tsv -c eruptions,waiting",
        "c.npy",
        "c.npy -c 1,2",
        "d.npy",
        "folder -c eruptions,waiting",
    ):
        table = run(f"evaluate {files} --grid 2:4:3,50:80:2").table
        np.testing.assert_allclose(table.density, gpukde.evaluate(FAITHFUL, grid).ravel(), rtol=1e-11)
    assert len(run("evaluate folder --by long --grid 3").table) == 18
    pd.DataFrame({"t": [[1], [2]]}).to_parquet("t.parquet")
    assert "column 't' holds values of type LIST" in run("evaluate t.parquet", 1).err


@pytest.mark.parametrize(("cell", "cause"), [("n/k", "holds 'n/k'"), (None, "is missing")])
def test_a_bad_cell_in_a_folder_is_named_by_its_file(run, tmp_path, cell, cause):
    for name, cells in {"a": ["1", "2"], "b": ["3"], "c": ["4", cell], "d": ["5"]}.items():
        (tmp_path / "x=1" / f"part={name}").mkdir(parents=True)
        pd.DataFrame({"v": cells}).to_parquet(f"x=1/part={name}/0.parquet")
    assert f"x=1/part=c/0.parquet: row 2, column 'v' {cause}" in run("evaluate x=1 -c v", 1).err


def test_the_examples_in_the_help_run(run, tmp_path, capfd, rng):
    table = pd.DataFrame(rng.random((60, 8)) * 99, columns=["age", "x", "y", "price", "a", "b", "c", "count"])
    quakes = table.assign(lon=table.x, lat=table.y / 2, time=pd.date_range("2020", periods=60))
    quakes.to_csv("quakes.csv", index=False)
    table["city"] = ["Oslo", "Lima"] * 30
    (tmp_path / "trips").mkdir()
    for name in ("data.csv", "table.csv"):
        table.to_csv(name, index=False)
    for name in ("data.parquet", "trips/0.parquet"):
        table.to_parquet(name)
    table[["x", "y"]].to_csv("places.csv", index=False)
    table[["x", "y"]].to_csv("data.txt", sep=" ", index=False)
    for words in ([], ["evaluate"], ["bandwidth"]):
        with pytest.raises(SystemExit):
            cli.main([*words, "--help"])
    examples = re.findall(r"^(?:example:| ) (?:cat (\S+) \| )?gpukde (.+)", capfd.readouterr().out, re.MULTILINE)
    assert len(examples) == 10
    for piped, words in examples:
        if piped:
            subprocess.run([*COMMAND, *words.split()], input=(tmp_path / piped).read_bytes(), check=True)
            assert capfd.readouterr().out.startswith("x,y,density")
        elif "quakes" not in words or importlib.util.find_spec("rioxarray"):
            run(words)


def test_every_format_out(run, monkeypatch):
    monkeypatch.setattr(loading, "_HELD_BYTES", 0)
    kde = gpukde.KDE(FAITHFUL)
    grid = kde.grid((5, 7))
    for name in ("o.csv", "o.tsv.gz", "o.parquet", "o.npy", "o.npz"):
        run(f"evaluate f.csv --grid 5,7 --log -o {name}")
    tables = pd.read_csv("o.csv"), pd.read_csv("o.tsv.gz", sep="\t"), pd.read_parquet("o.parquet")
    for table in tables:
        assert list(table) == ["eruptions", "waiting", "log_density"]
        np.testing.assert_allclose(table.log_density, kde.logpdf(table), rtol=1e-11)
    with np.load("o.npz") as arrays:
        np.testing.assert_array_equal(arrays["axis1"], grid.axes[1])
        np.testing.assert_array_equal(arrays["log_density"], np.load("o.npy"))
    np.testing.assert_array_equal(np.load("o.npy"), kde.logpdf(grid))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--bw 0.3,4 --adjust 2 --rtol 1e-9 --atol 0 --method direct --threads 1", {"bw": [0.6, 8]}),
        ("--bw 0.1,0.5;0.5,30 --backend cpu --no-progress", {"bw": [[0.1, 0.5], [0.5, 30]]}),
        ("--kernel biweight --radius 9 --no-normalize", {"kernel": "biweight", "radius": 9, "normalize": False}),
        (
            "--bw PLUGIN --bounds -1:6,: --period none,60",
            {"bw": "plugin", "bounds": [(-1, 6), None], "period": [None, 60]},
        ),
        ("--adaptive balloon --neighbors 9", {"adaptive": "balloon", "neighbors": 9}),
        ("--weights waiting --bw-factors eruptions", {"weights": FAITHFUL.waiting, "bw_factors": FAITHFUL.eruptions}),
    ],
)
def test_options(run, words, options):
    table = run(f"evaluate f.csv --columns eruptions,waiting --grid -1:5:4,6 {words}").table
    assert table.eruptions.unique().tolist() == [-1, 1, 3, 5]
    np.testing.assert_allclose(table.density, gpukde.evaluate(FAITHFUL, table, **options), rtol=1e-9)


def test_other_columns_and_the_order_of_rows_are_kept(run, tmp_path):
    rows = ["007,1.50,NA,=1+1", '12345678901234567890,,"a,""b""",-3', "9,4,é,@x", "3,2,,+1"]
    (tmp_path / "u.csv").write_text(lines("id,x,=note,density", *rows), "utf-8")
    words, logs = (
        "evaluate u.csv -c x --bw 1 --nan-policy omit --leave-one-out --log",
        gpukde.KDE([1.5, np.nan, 4, 2], 1, nan_policy="omit").leave_one_out(True),
    )
    table = pd.read_csv(io.StringIO(run(words).text), dtype=str, keep_default_na=False)
    assert list(table) == ["id", "x", "'=note", "density", "log_density"]
    assert table.iloc[:, :4].to_numpy().tolist() == [
        ["007", "1.50", "NA", "'=1+1"],
        ["12345678901234567890", "", 'a,"b"', "-3"],
        ["9", "4", "é", "'@x"],
        ["3", "2", "", "+1"],
    ]
    np.testing.assert_allclose(table.log_density.astype(float), logs)
    run("evaluate u.csv u.csv -c x --bw 1 --nan-policy omit --at-points -o o.parquet")
    typed = pd.read_parquet("o.parquet")
    assert (typed.id[0], typed.x[0], typed.density[0], list(typed)[-1], len(typed)) == (
        "007",
        1.5,
        "=1+1",
        "density_2",
        8,
    )


def test_at_the_rows_of_another_file(run):
    pd.DataFrame({"name": ["p", "q"], "Waiting": [80, None], "eruptions": [4, 2]}).to_csv("at.csv", index=False)
    table = run("evaluate f.csv --at at.csv").table
    assert list(table) == ["name", "Waiting", "eruptions", "density"]
    np.testing.assert_allclose(table.density, gpukde.evaluate(FAITHFUL, [[4, 80], [2, np.nan]]))


def test_columns_are_matched_by_name(run, tmp_path):
    FAITHFUL[["waiting", "eruptions"]].to_csv("g.csv", index=False)
    assert run("bandwidth f.csv g.csv -c 1").text == run("bandwidth f.csv f.csv -c eruptions").text
    (tmp_path / "bare.csv").write_text(lines(*ROWS))
    for words in ("bare.csv -c x1,x0 --at bare.csv", "f.csv --at bare.csv", "bare.csv --at f.csv", "f.csv --at g.csv"):
        np.testing.assert_allclose(run(f"evaluate {words}").table.density, EXPECTED)


def test_parquet_keeps_its_types_and_takes_no_columns_from_above(run):
    frame = FAITHFUL.assign(t=pd.date_range("2020", periods=272, tz="Asia/Tokyo"), k=pd.Categorical(["a", "b"] * 136))
    os.makedirs("waiting=7/data")
    frame.to_parquet("waiting=7/data/parts", partition_cols=["k"], index=False)
    assert run("bandwidth waiting=7/data/parts -c waiting").table.bw[0] == pytest.approx(
        gpukde.KDE(frame.waiting).bandwidth.std[0]
    )
    frame.to_parquet("a.parquet")
    run("evaluate a.parquet -c eruptions,waiting --at-points -o b.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("b.parquet"), frame.assign(density=EXPECTED))


def test_a_damaged_gzip_file(run, tmp_path):
    (tmp_path / "u.csv.gz").write_bytes(gzip.compress(CLEAN.encode(), 0).replace(b"3.6,79", b"9.6,79"))
    assert "not a whole gzip file" in run("evaluate u.csv.gz", 1).err


def test_a_row_without_weight_has_its_groups_density(run, tmp_path):
    (tmp_path / "u.csv").write_text(lines("x,w,g", "1,1,a", "2,0,a", "3,1,a"))
    assert run("evaluate u.csv --bw 1 --weights w --by g --at-points").table.density[1] == pytest.approx(0.241971, 1e-5)


def test_groups(run, tmp_path):
    frame = pd.concat([PIMA.assign(type=PIMA.type.map({"No": "=1+1", "Yes": "$x_$"})), PIMA[:1].assign(type="lone")])
    frame.to_csv("p.csv", index=False)
    done = run("evaluate p.csv -c glu --by TYPE --grid 9 --plot p.svg")
    assert done.err.startswith("gpukde: warning: 1 of 3 groups got NaN: 'lone'")
    assert done.table.type.unique().tolist() == ["$x_$", "'=1+1", "lone"]
    own = done.table[done.table.type == "$x_$"]
    np.testing.assert_allclose(own.density, gpukde.evaluate(PIMA.glu[PIMA.type == "Yes"], own.glu))
    assert "$x_$" in (tmp_path / "p.svg").read_text()
    others = run("evaluate p.csv -c glu,bmi --by type --leave-one-out --plot p.png").table.density
    np.testing.assert_allclose(
        others[:-1][PIMA.type == "No"], gpukde.KDE(PIMA[PIMA.type == "No"][["glu", "bmi"]]).leave_one_out()
    )
    assert run("evaluate p.csv -c glu,bmi --by type --grid 4 --plot p.png").table.shape == (48, 4)
    assert run("evaluate p.csv -c glu --by npreg --bw 5 --grid 100:100:1").table.npreg.is_monotonic_increasing
    assert list(run("evaluate p.csv -c glu --by type --at p.csv").table)[:2] == ["type_2", "npreg"]


def test_bandwidth(run):
    assert run("bandwidth f.csv -c waiting --selector sj").table.bw[0] == pytest.approx(2.49684, 1e-5)
    np.testing.assert_allclose(run("bandwidth f.csv").table.iloc[:, 2:], gpukde.KDE(FAITHFUL).bandwidth.covariance)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("f.csv -o f.csv", "also an input"),
        ("f.csv -o link.csv", "also an input"),
        ("link.csv --at f.csv -o ./f.csv", "also an input"),
        ("f.csv -o no/o.csv", "folder does not exist"),
        ("f.csv -o o.xlsx", "must end in"),
        ("g.csv", "g.csv: No such file"),
        (".", "no Parquet file"),
        ("f.csv -c size", "no column 'size'; it has 'eruptions', 'waiting'"),
        ("f.csv --grid 3,3,3", "each of the 2 columns"),
        ("f.csv -c 1,2,2 --bw 1 --grid 1000000 -o o.npy", "its 1e+18 values"),
        ("f.csv --bw -1", "bw must be positive"),
        ("f.csv --plot p.doc", "suffix of a picture"),
    ],
)
def test_refusals(run, tmp_path, words, message):
    os.symlink("f.csv", "link.csv")
    assert message in run(f"evaluate {words}", 1).err
    assert (sorted(os.listdir()), (tmp_path / "f.csv").read_text()) == (["f.csv", "link.csv"], CLEAN)


def start(tmp_path, *words, **options):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "o.csv").write_text("old")
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    command = [*COMMAND, "evaluate", DATA / "faithful.csv", *words]
    return subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def assert_stopped(process, tmp_path, status, message):
    assert (process.stderr.read().decode(), process.wait()) == (f"gpukde: {message}\n", status)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["o.csv", "scratch"]
    assert (tmp_path / "o.csv").read_text() == "old"


@pytest.mark.parametrize("name", ["o.csv", "o.npy"])
def test_a_full_disk(run, name):
    Path(name).write_text("old")
    # The kernels are compiled, and saved, while there is room.
    run(words := "evaluate f.csv --grid 300 -o other.npy")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        assert run(words.replace("other.npy", name), 1).err == "gpukde: cannot write: File too large.\n"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (sorted(os.listdir()), Path(name).read_text()) == (["f.csv", name, "other.npy"], "old")


def test_a_closed_pipe(tmp_path):
    with start(tmp_path) as process:
        assert process.stdout.readline() == b"eruptions,waiting,density\n"
        process.stdout.close()
        assert_stopped(process, tmp_path, 141, "the output was closed before its end.")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_it_writes(tmp_path, number):
    with start(tmp_path, "--grid", "2800", "-o", "o.csv") as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".gpukde-*/*")):
            time.sleep(0.01)
        process.send_signal(number)
        assert_stopped(process, tmp_path, 128 + number, "stopped.")


def test_bandwidth_with_a_wall(run, rng):
    np.save("waits.npy", waits := rng.exponential(size=1000))
    found = run("bandwidth waits.npy --selector sj --bounds 0:").table.bw[0]
    assert found == pytest.approx(gpukde.select_bandwidth(waits, "sj", bounds=(0, None)).std[0])


def test_spaces_around_a_label_do_not_make_another_group(run, tmp_path):
    (tmp_path / "spaced.csv").write_text(lines("x, g", "1, a", "2,a", "3,a ", "4, b c", "6, b c"))
    assert run("evaluate spaced.csv --by g --bw 1 --grid 2").table.g.tolist() == ["a", "a", "b c", "b c"]


def test_a_large_file_is_not_read_for_checksums(run, monkeypatch, rng):
    monkeypatch.delattr("gpukde.interop.tables.MappedTable._read_checksums")
    np.save("large.npy", rng.normal(size=(2_200_000, 1)))
    assert run("evaluate large.npy --grid 0:1:2").table.density[0] == pytest.approx(0.399, 0.02)
