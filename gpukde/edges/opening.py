"""Opens an input by its name."""

import shutil
import sys
import tempfile
from pathlib import Path

from gpukde.edges.queries import ParquetFiles
from gpukde.edges.sources import ArrayFile, Source
from gpukde.edges.text import Dialect, TextFile

_PARQUET = (".parquet", ".pq")


def files_of(name: str) -> list[Path]:
    """The file of that name, or a folder's Parquet files."""
    path = Path(name)
    if not path.is_dir():
        return [path]
    inside = (own for own in path.rglob("*") if own.suffix.lower() in _PARQUET and own.is_file())
    return sorted(own for own in inside if not any(part[0] in "._" for part in own.relative_to(path).parts))


def open_source(name: str, dialect: Dialect, threads: int, scratch: Path) -> Source:
    """A file, a folder of Parquet files, or - for standard input. What can be read only once is copied to `scratch`."""
    path, suffix = Path(name), Path(name).suffix.lower()
    if name != "-" and path.is_dir():
        if not (paths := files_of(name)):
            raise ValueError(f"the folder {name} holds no Parquet file. Name other files one by one.")
        return ParquetFiles(paths, name, True, threads)
    with sys.stdin.buffer if name == "-" else path.open("rb") as stream:
        if name == "-" or not path.is_file():
            with tempfile.NamedTemporaryFile(suffix=suffix, dir=scratch, delete=False) as copy:
                shutil.copyfileobj(stream, copy, 1 << 20)
            path = Path(copy.name)
    title = "standard input" if name == "-" else name
    if suffix in (".xls", ".xlsx", ".ods", ".npz", ".zip"):
        raise ValueError(f"{title} is not a kind of file that gpukde reads. Save it as CSV, Parquet or .npy.")
    if suffix == ".npy":
        return ArrayFile(path, title)
    return (
        ParquetFiles([path], title, False, threads) if suffix in _PARQUET else TextFile(path, title, dialect, threads)
    )
