"""Writing files so that a kill or a full disk leaves the old content, and users' text stays text."""

import csv
import io
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

Parsed = TypeVar("Parsed")


def replace_file(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)  # in a folder from elsewhere, it may be a link
        with draft.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    replace_file(path, json.dumps(data, indent=2) + "\n")


def read_json(path: Path, parse: Callable[[Any], Parsed]) -> Parsed:
    try:
        return parse(json.loads(path.read_bytes()))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot read {path}: {reason}.") from error


def read_record(path: Path) -> dict[str, Any]:
    """One that training can do without. If it is missing, or damaged and then set aside, it is empty."""
    try:
        return read_json(path, dict) if path.is_file() else {}
    except ValueError as error:
        warnings.warn(f"{error} It begins anew.", stacklevel=1)
        path.replace(path.with_suffix(".damaged"))
        return {}


def without_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    """A value that does not exist, such as a return before any episode has ended, is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name, "")) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
