"""Read data by CmdStan's rules for JSON."""

import json
import os
from collections.abc import Mapping
from difflib import get_close_matches
from math import prod
from numbers import Real
from typing import Any

import numpy as np

from coarea.errors import ModelError
from coarea.frontends.stan.language.source import read_text
from coarea.frontends.stan.types import Type
from coarea.frontends.stan.values import StanError
from coarea.model.labels import align_together

Data = Mapping[str, Any] | str | os.PathLike[str] | None
_SPELLED = {"nan", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}


def read_data(data: Data) -> Mapping[str, Any]:
    if data is None or isinstance(data, Mapping):
        return dict(zip(data, align_together(list(data.values())), strict=True)) if data else {}
    if not isinstance(data, str | os.PathLike):
        raise ModelError(f"`data` must be a dict or a JSON file, not {type(data).__name__}.")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found:
                raise ModelError(f"{data} defines {name!r} twice: keep one.")
            found[name] = value
        return found

    try:
        content = json.loads(read_text(data, "the data file"), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{data}:{error.lineno}: this is not valid JSON. {error.msg} at column {error.colno}."
        ) from None
    except RecursionError:
        raise ModelError(f"{data} is nested too deeply to be Stan data.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{data} must hold one JSON object, with an entry for each variable.")
    return content


def variable(data: Mapping[str, Any], name: str, kind: Type) -> np.ndarray:
    dtype = int if kind.is_int else float
    if name not in data:
        if not prod(kind.shape):
            return np.zeros(kind.shape, dtype)
        near = get_close_matches(
            name.lower(), spellings := {str(x).lower(): x for x in data}, 1, 0.8
        )
        hint = "".join(f" They do have {spellings[x]!r}." for x in near)
        raise StanError(f"the data have no variable {name!r}.{hint}")
    array = _numbers(data[name], name)
    if array.shape != kind.shape and (array.size or prod(kind.shape)):
        raise StanError(
            f"{name!r} is declared {_described(kind.shape)}, but the data give it "
            f"{_described(array.shape)}."
        )
    if kind.is_int:
        wrong = array[(array != np.round(array)) | ~(abs(array) < 2**31)]
        if wrong.size:
            raise StanError(f"{name!r} must hold integers of 32 bits, but it has {wrong[0]}.")
    return array.reshape(kind.shape).astype(dtype)


def _described(shape: tuple[int, ...]) -> str:
    return f"with the size {list(shape)}" if shape else "as a single number"


def _numbers(given: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(given):
        raise StanError(f"{name!r} has masked values. Stan has no missing data: leave them out.")
    try:
        array = np.asarray(given)
    except ValueError:
        raise StanError(f"{name!r} is not rectangular: its rows differ in length.") from None
    if array.dtype.kind not in "biuf":
        array = np.asarray(given, object)
        for item in array.ravel():
            if not (isinstance(item, Real) or (isinstance(item, str) and item.lower() in _SPELLED)):
                shown = "null" if item is None else repr(item)[:40]
                raise StanError(f"{name!r} must hold numbers, but it has {shown}.")
    try:
        return array.astype(float)
    except OverflowError:
        raise StanError(f"{name!r} has a number that is too large.") from None
