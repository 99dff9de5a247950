"""Read the strings of a .json file: a list of strings or of records, perhaps under one key."""

import json
import re
from typing import Any

from paren_rnn import InputError
from paren_rnn.strings import normalize_string

_STRING = re.compile(r"\s*+[()][()\s]*+")


def read_json_strings(path: str, column: int | None) -> list[str]:
    """`column` counts from 1, and selects an index or a key of the records."""
    try:
        with open(path, "rb") as file:
            items = _find_list(json.load(file))
        records = [_convert_to_record(item) for item in items]
        key = _find_string_key(records, column)
        return [_get_string(record, key, number) for number, record in enumerate(records, start=1)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _find_list(document: Any) -> list:
    if isinstance(document, dict):
        keys = [key for key, value in document.items() if _may_contain_strings(value)]
        if len(keys) > 1:
            raise InputError(
                f"expected strings under one key, but found {keys[0]!r} and {keys[1]!r}"
            )
        document = document[keys[0]] if keys else None
    if not isinstance(document, list) or not document:
        raise InputError("it has no strings: expected a list of strings or of records")
    return document


def _may_contain_strings(value: Any) -> bool:
    """A title, or a list of labels, may stand beside the list of strings."""
    if isinstance(value, list):
        return any(isinstance(item, str | list | dict) for item in value)
    if isinstance(value, dict):
        return any(map(_may_contain_strings, value.values()))
    return _is_nonempty_string(value)


def _convert_to_record(item: Any) -> dict:
    if isinstance(item, dict):
        return item
    if isinstance(item, list):
        return dict(enumerate(item))
    return {None: item}


def _find_string_key(records: list[dict], column: int | None) -> Any:
    first_keys = list(records[0])
    if column is not None:
        if column > len(first_keys):
            raise InputError(f"item 1 has no column {column}")
        return first_keys[column - 1]
    keys = {key for record in records for key in record if _is_nonempty_string(record[key])}
    if len(keys) > 1:
        names = " and ".join(sorted(map(repr, keys))[:2]).replace("None", "the top level")
        raise InputError(f"there are strings at {names}: pick one with --column N, counted from 1")
    if keys:
        return keys.pop()
    if len(first_keys) == 1:
        return first_keys[0]
    raise InputError("it has no strings of parentheses")


def _is_nonempty_string(value: Any) -> bool:
    return isinstance(value, str) and bool(_STRING.fullmatch(value))


def _get_string(record: dict, key: Any, number: int) -> str:
    if key not in record:
        expected = "is not a string" if key is None else f"has no value at {key!r}"
        raise InputError(f"item {number} {expected}")
    value = record[key]
    if not isinstance(value, str):
        raise InputError(f"item {number}: expected a string, not {json.dumps(value)[:60]}")
    return normalize_string(value, f"item {number}, ")
