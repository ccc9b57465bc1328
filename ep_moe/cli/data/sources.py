"""The records of a data file, streamed through the `datasets` library with their values as they were written.

Left to infer types, Arrow and pandas turn "007" into 7, "NA" into null and a date into a timestamp, and give each
object the keys of all the others. So `datasets` reads CSV cells and JSON lines as strings.
"""

import csv
import gzip
import importlib.util
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ep_moe import files

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_BINARY = (".parquet", ".arrow")
RECORD_SUFFIXES = _JSON + _TABLES + _BINARY
_LONGEST_RECORD = 2**24  # This counts characters.
_ROWS_AT_ONCE = 64
_ROWS_CONVERTED_AT_ONCE = 8
_CHARACTERS_AT_ONCE = 2**14
# Files that were joined have a byte-order mark in the middle.
_AROUND_A_LINE = " \t,\ufeff"


class Record(NamedTuple):
    place: str  # An example is "line 3".
    value: object


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> Iterator[str]:
    """The file's text in pieces, decompressed if its name ends in .gz."""
    if path.suffix.lower() != ".gz":
        yield from files.read_pieces(path)
        return
    try:
        with gzip.open(path) as stream:
            yield from files.decode(stream, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error


def starts_with_record(text: str, fields: Collection[str]) -> bool:
    """Whether the text opens a JSON object and has one of the fields."""
    return bool(re.match(r'\s*\[?\s*\{\s*"', text)) and any(
        re.search(rf'"{re.escape(key)}"\s*:', text) for key in fields
    )


def read_records(path: Path, pieces: Iterator[str]) -> Iterator[Record]:
    """`pieces` is the file's text, which is not touched if the format is binary."""
    for package in ("datasets", "ijson"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"reading {path} needs two packages: pip install datasets ijson", name=package)
    with tempfile.TemporaryDirectory() as scratch:
        # `datasets` takes a file's name for a pattern and its text for UTF-8, so it gets a link or a copy.
        staged = Path(scratch, "records")
        if suffix_of(path) in _BINARY:
            staged.symlink_to(path.resolve())
            yield from _read_arrow(path, staged)
        elif suffix_of(path) in _TABLES:
            yield from _read_table(path, pieces, staged)
        else:
            yield from _read_json(path, pieces, staged)


def _stream(kind: str, staged: Path, **options: Any) -> Iterator[Any]:
    """The file's rows, as Arrow tables. `load_dataset` would report each use to a server, and a builder does not."""
    from datasets.packaged_modules.arrow.arrow import Arrow
    from datasets.packaged_modules.csv.csv import Csv
    from datasets.packaged_modules.parquet.parquet import Parquet
    from datasets.packaged_modules.text.text import Text

    builder = dict(arrow=Arrow, csv=Csv, parquet=Parquet, text=Text)[kind]
    dataset = builder(data_files=str(staged), cache_dir=str(staged.with_name("cache")), **options)
    return dataset.as_streaming_dataset("train").with_format("arrow").iter(_ROWS_CONVERTED_AT_ONCE)


def _read_arrow(path: Path, staged: Path) -> Iterator[Record]:
    import pyarrow.dataset

    kind = suffix_of(path).removeprefix(".")
    # By default Arrow reads far ahead, and so holds much of a large file.
    in_pages = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True)
    options = dict(batch_size=_ROWS_AT_ONCE, fragment_scan_options=in_pages) if kind == "parquet" else {}
    numbers = itertools.count(1)
    try:
        with _quiet_datasets():
            for table in _stream(kind, staged, **options):
                row_type = pyarrow.struct(table.schema)
                for row in table.to_pylist():
                    yield Record(f"record {next(numbers)}", dict.fromkeys(row) | _as_written(row, row_type))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole {kind.title()} file: {error}") from error


def _as_written(value: Any, kind: Any) -> Any:
    """Without the nulls that stand for the keys of other rows, and with JSON fields decoded."""
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value


def _read_table(path: Path, pieces: Iterator[str], staged: Path) -> Iterator[Record]:
    with _create(staged) as copy:
        copy.writelines(_with_bounded_lines(path, pieces))
    limit = csv.field_size_limit(_LONGEST_RECORD)
    try:
        separator, header = _split_header(path, staged)
        if not header:
            return
        # A spare column shows a row that is too long, which pandas would cut short or shift.
        names = [str(number) for number in range(len(header) + 1)]
        # Only a converter stops pandas from reading "007" as a number. A column's type is applied after that.
        converters = dict.fromkeys(names, _unchanged)
        options: dict[str, Any] = dict(
            sep=separator, header=None, names=names, converters=converters, keep_default_na=False
        )
        # A space is part of a cell, unless the header shows that one is typed after every separator.
        options["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        with _quiet_datasets():
            tables = _stream("csv", staged, engine="python", chunksize=_ROWS_AT_ONCE, **options)
            yield from _named_cells(path, (row.values() for table in tables for row in table.to_pylist()))
    finally:
        csv.field_size_limit(limit)


def _unchanged(cell: str | None) -> str | None:
    return cell


def _split_header(path: Path, table: Path) -> tuple[str, list[str]]:
    """The separator that splits the header into the most names, and those names."""
    with table.open(encoding="utf-8") as lines:
        header = next((line for line in lines if line.strip()), "")
    separators = "\t" if suffix_of(path) == ".tsv" else ",;\t|"
    splits = {separator: next(csv.reader([header], delimiter=separator)) for separator in separators}
    return max(splits.items(), key=lambda split: len(split[1]))


def _named_cells(path: Path, rows: Iterator[Iterable[str | None]]) -> Iterator[Record]:
    header: list[str] = []
    for number in itertools.count(1):
        try:
            row = next(rows, None)
        except (ValueError, csv.Error) as error:
            # Rows are parsed in batches, so the bad one may be any of the next batch.
            place = f"rows {number} to {number + _ROWS_AT_ONCE}"
            raise ValueError(
                f"{path}, {place}: a row has a stray quote, or more cells than the first ({error})"
            ) from error
        if row is None:
            return
        cells = [cell for cell in row if cell is not None]
        if not any(cell.strip() for cell in cells):
            continue
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise ValueError(f"{path} has two columns named {repeated[0]}")
        elif len(cells) != len(header):
            raise ValueError(
                f"{path}, row {number}: it has {'more' if len(cells) > len(header) else 'fewer'} cells than the header "
                f"({', '.join(header)}); the header must come first, and a cell that holds the separator needs quotes"
            )
        elif [cell.strip("\ufeff ") for cell in cells] != header:  # Files that were joined repeat their header.
            yield Record(f"row {number}", dict(zip(header, cells, strict=True)))


def _read_json(path: Path, pieces: Iterator[str], staged: Path) -> Iterator[Record]:
    start = ""
    for piece in pieces:
        start += piece
        content = start.lstrip()
        if content.startswith("[") or "\n" in content or len(start) > _LONGEST_RECORD:
            break
    text = itertools.chain([start], pieces)
    first_line = start.lstrip().partition("\n")[0].rstrip()
    is_array = first_line.startswith("[")
    is_indented = first_line.endswith(("{", "[", ",")) and not first_line.endswith("},")
    is_lines = not is_array and not is_indented
    with _create(staged) as copy:
        copy.writelines(_with_bounded_lines(path, text) if is_lines else _as_lines(path, text, is_array))
    tables = _stream("text", staged, chunksize=_CHARACTERS_AT_ONCE)
    for number, line in enumerate((line for table in tables for line in table["text"].to_pylist()), 1):
        place = f"line {number}" if is_lines else f"record {number}"
        if line.strip(_AROUND_A_LINE):
            try:
                value = json.loads(line.strip(_AROUND_A_LINE))
            except (ValueError, RecursionError) as error:
                cause = re.sub("( starting)? at$", "", getattr(error, "msg", str(error)))
                raise ValueError(f"{path}, {place}: this record is not valid JSON ({cause})") from error
            yield Record(place, value)


def _as_lines(path: Path, pieces: Iterable[str], is_array: bool) -> Iterator[str]:
    """A line for each item of an array, or for each indented object. `datasets` would hold either whole in memory."""
    import ijson

    finished = ijson.sendable_list()
    parser = ijson.items_coro(finished, "item" if is_array else "", multiple_values=True)
    count = 0
    pending = 0  # This counts the characters since the end of the last record.
    try:
        for piece in pieces:
            parser.send(piece.encode())
            pending = 0 if finished else pending + len(piece)
            if pending > _LONGEST_RECORD:
                raise ValueError(f"{path}, record {count + 1}: it passes the limit of {_LONGEST_RECORD} characters")
            count += len(finished)
            yield from (json.dumps(value, default=float, ensure_ascii=False) + "\n" for value in finished)
            finished.clear()
        parser.close()
    except (ijson.JSONError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error).partition("\n")[0].replace("premature EOF", "it or its array is not closed")
        raise ValueError(f"{path}, record {count + len(finished) + 1}: this is not valid JSON ({cause})") from error


def _with_bounded_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    line = 1
    length = 0  # This is that line's length so far.
    for piece in pieces:
        if length + len(piece.partition("\n")[0]) > _LONGEST_RECORD:
            raise ValueError(f"{path}, line {line}: it passes the limit of {_LONGEST_RECORD} characters")
        line += piece.count("\n")
        length = len(piece.rpartition("\n")[2]) + (0 if "\n" in piece else length)
        yield piece


@contextmanager
def _create(staged: Path) -> Iterator[TextIO]:
    with files.naming_a_full_disk(f"TMPDIR ({tempfile.gettempdir()})"), staged.open("w", encoding="utf-8") as copy:
        yield copy


@contextmanager
def _quiet_datasets() -> Iterator[None]:
    """It logs each error that it raises, under the name of the copy."""
    import datasets

    level = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)
