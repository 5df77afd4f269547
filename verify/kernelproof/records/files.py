"""Reading and writing records, with one clear line for whatever is wrong with a file."""

import hashlib
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from kernelproof.errors import InputError
from kernelproof.records.base import FORMAT_VERSION, PATTERN_NAMES, READABLE_VERSIONS

MAX_FILE_BYTES = 16_000_000
MAX_NESTING = 32
# pydantic describes every fault of a document, and an empty object can have a dozen.
MAX_VALUES, MAX_CONTAINERS = 500_000, 50_000
LARGEST_NUMBER = 1e100  # so that sums and products of a few stay finite
SURROGATE = re.compile(r"[\ud800-\udfff]")

Model = TypeVar("Model", bound=BaseModel)


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def text_digest(content: bytes) -> str:
    """A SHA-256 that does not change when git converts the line ends."""
    return sha256(content.replace(b"\r\n", b"\n"))


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file() and path.exists() and not path.is_dir():  # opening a pipe would wait for a writer
            raise InputError(f"{path}: is a pipe, a socket or a device; give a plain file")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return content


def read_text(path: Path) -> str:
    return decoded(read_bytes(path), path)


def decoded(content: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")


def nested_too_deeply(path: Path) -> InputError:
    return InputError(f"{path}: nested more than the limit of {MAX_NESTING} levels")


def _telling_items(items: list[Any]) -> list[Any]:
    """Most of a record is lists of samples, of which only the extremes can pass a limit."""
    return [min(items), max(items)] if set(map(type, items)) == {int} else items


def require_within_limits(document: object, path: Path) -> None:
    """Of what a JSON or TOML parser returns."""
    level, values, containers = [document], 0, 0
    for _ in range(MAX_NESTING):
        below: list[object] = []
        for item in level:
            if isinstance(item, (int, float)):
                if abs(item) > LARGEST_NUMBER:
                    raise InputError(f"{path}: has a number beyond the limit of {LARGEST_NUMBER:g}")
            elif isinstance(item, str):
                if not item.isascii() and SURROGATE.search(item):
                    raise InputError(f"{path}: has a string with half of a surrogate pair, which is not text")
            elif isinstance(item, (dict, list)):
                below += [*item, *item.values()] if isinstance(item, dict) else _telling_items(item)
                values, containers = values + len(item), containers + 1
        if values > MAX_VALUES:
            raise InputError(f"{path}: has more than the limit of {MAX_VALUES:,} values")
        if containers > MAX_CONTAINERS:
            raise InputError(f"{path}: has more than the limit of {MAX_CONTAINERS:,} lists and objects")
        level = below
    if level:
        raise nested_too_deeply(path)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f'the key "{key}" appears twice')
        unique[key] = value
    return unique


def _json_value(content: bytes, path: Path, constant: Callable[[str], Any] = _refuse_constant) -> Any:
    try:
        document = json.loads(content, object_pairs_hook=_without_duplicates, parse_constant=constant)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    except RecursionError:
        raise nested_too_deeply(path) from None
    require_within_limits(document, path)
    return document


def read_json_value(path: Path) -> Any:
    return _json_value(read_bytes(path), path)


def read_json(path: Path, constant: Callable[[str], Any] = _refuse_constant) -> dict[str, Any]:
    """`constant` reads NaN and the infinities, which are no JSON but which Python's own files may have."""
    return parse_json(read_bytes(path), path, constant)


def parse_json(content: bytes, path: Path, constant: Callable[[str], Any] = _refuse_constant) -> dict[str, Any]:
    if not isinstance(document := _json_value(content, path, constant), dict):
        raise InputError(f"{path}: expected a JSON object, found a {type(document).__name__}")
    return document


def validate(model: type[Model], document: dict[str, Any], path: Path) -> Model:
    version = document.get("format_version", FORMAT_VERSION)
    if version not in READABLE_VERSIONS:
        raise InputError(f"{path}: format_version is {version!r}; this kernelproof reads up to {FORMAT_VERSION}")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        if first["type"] == "value_error":
            raise InputError(f"{path}: {first['ctx']['error']}") from None
        cause = PATTERN_NAMES.get(first.get("ctx", {}).get("pattern", ""), first["msg"])
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {cause}") from None


def read_record(model: type[Model], path: Path) -> Model:
    return validate(model, read_json(path), path)


def content_digest(document: dict[str, Any]) -> str:
    """A SHA-256 of a JSON document's values, whatever its layout or encoding."""
    return sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def to_json(document: dict[str, Any]) -> bytes:
    """Indented JSON, with each list of numbers on one line."""
    text = json.dumps(document, indent=1, allow_nan=False)
    text = re.sub(r"\[\n[-+.,e\d\s]+\]", lambda numbers: json.dumps(json.loads(numbers.group())), text)
    return f"{text}\n".encode()


def file_digest(file: str) -> str | None:
    return sha256(Path(file).read_bytes()) if Path(file).is_file() else None
