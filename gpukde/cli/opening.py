"""Opens an input by its name."""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from gpukde.cli.arrays import ArrayFile
from gpukde.cli.parquet import ParquetFiles
from gpukde.cli.sources import PARQUET, Dialect, Source
from gpukde.cli.text import TextFile
from gpukde.interop.extras import needs

# These check that what they unpack is whole.
_PACKED: dict[str, tuple[str, Callable[[IO[bytes]], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", lambda stream: pa.CompressedInputStream(stream, "bz2")),
    ".zst": ("Zstandard", lambda stream: pa.CompressedInputStream(stream, "zstd")),
}
_REFUSED = (".xls", ".ods", ".npz", ".zip", ".7z", ".tar", ".tgz", ".xz", ".lz4")


def files_of(name: str) -> list[Path]:
    """The file of that name, or a folder's Parquet files."""
    path = Path(name)
    if not path.is_dir():
        return [path]
    inside = (entry for entry in path.rglob("*") if entry.suffix.lower() in PARQUET and entry.is_file())
    return sorted(entry for entry in inside if not any(part[0] in "._" for part in entry.relative_to(path).parts))


def _copy(name: str, suffix: str, scratch: Path) -> Path:
    """A file that can be read many times."""
    with sys.stdin.buffer if name == "-" else open(name, "rb") as stream:
        if name != "-" and suffix not in _PACKED and Path(name).is_file():
            return Path(name)
        kind, unpack = _PACKED.get(suffix, ("", lambda stream: stream))
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            try:
                shutil.copyfileobj(unpack(stream), copy, 1 << 20)
            except (OSError, EOFError, zlib.error) as error:
                # Only the system's errors, such as a full disk, have a number.
                if getattr(error, "errno", None):
                    raise
                raise ValueError(f"{name} is not a whole {kind} file: {error}.") from None
    return Path(copy.name)


def open_source(name: str, dialect: Dialect, threads: int, scratch: Path) -> Source:
    """A file, a folder of Parquet files, or - for standard input."""
    if name != "-" and Path(name).is_dir():
        if not (paths := files_of(name)):
            raise ValueError(f"the folder {name} holds no Parquet file. Name other files one by one.")
        return ParquetFiles(paths, name, Path(name), dialect, threads)
    title, suffix = "standard input" if name == "-" else name, Path(name).suffix.lower()
    path = _copy(name, suffix, scratch)
    if suffix in _PACKED:
        suffix = Path(Path(name).stem).suffix.lower()
    if suffix in _REFUSED:
        raise ValueError(f"{title} is not a kind of file that gpukde reads. Save it as CSV, .xlsx, Parquet or .npy.")
    if suffix == ".npy":
        return ArrayFile(path, title, dialect)
    if suffix in PARQUET:
        return ParquetFiles([path], title, None, dialect, threads)
    if suffix in (".xlsx", ".xlsm"):
        with needs("cli", "reading a workbook"):
            from gpukde.cli.workbooks import sheet_as_text
        dialect = dialect._replace(sep="\t", encoding="utf-8", decimal=dialect.decimal or ".")
        path = sheet_as_text(path, title, dialect, scratch)
    return TextFile(path, title, dialect, threads)
