"""Opens an input by its name."""

import gzip
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

from gpukde.edges.queries import ParquetFiles
from gpukde.edges.sources import PARQUET, ArrayFile, Source
from gpukde.edges.text import Dialect, TextFile


def files_of(name: str) -> list[Path]:
    """The file of that name, or a folder's Parquet files."""
    path = Path(name)
    if not path.is_dir():
        return [path]
    inside = (own for own in path.rglob("*") if own.suffix.lower() in PARQUET and own.is_file())
    return sorted(own for own in inside if not any(part[0] in "._" for part in own.relative_to(path).parts))


def _copy(name: str, suffix: str, scratch: Path) -> Path:
    """A file that can be read many times. Unlike DuckDB, Python checks what it unpacks."""
    with sys.stdin.buffer if name == "-" else open(name, "rb") as stream:
        if name != "-" and suffix != ".gz" and Path(name).is_file():
            return Path(name)
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            try:
                shutil.copyfileobj(gzip.GzipFile(fileobj=stream) if suffix == ".gz" else stream, copy, 1 << 20)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ValueError(f"{name} is not a whole gzip file: {error}.") from None
    return Path(copy.name)


def open_source(name: str, dialect: Dialect, threads: int, scratch: Path) -> Source:
    """A file, a folder of Parquet files, or - for standard input."""
    if name != "-" and (folder := Path(name).absolute()).is_dir():
        if "=" in str(folder):
            # DuckDB would take the folders above it for columns too.
            (link := Path(tempfile.mkdtemp(dir=scratch)) / "parts").symlink_to(folder, True)
            folder = link
        if not (paths := files_of(str(folder))):
            raise ValueError(f"the folder {name} holds no Parquet file. Name other files one by one.")
        return ParquetFiles(paths, name, folder, threads)
    title, suffix = "standard input" if name == "-" else name, Path(name).suffix.lower()
    path = _copy(name, suffix, scratch)
    if suffix in (".xls", ".xlsx", ".ods", ".npz", ".zip"):
        raise ValueError(f"{title} is not a kind of file that gpukde reads. Save it as CSV, Parquet or .npy.")
    if suffix == ".npy":
        return ArrayFile(path, title)
    return ParquetFiles([path], title, None, threads) if suffix in PARQUET else TextFile(path, title, dialect, threads)
