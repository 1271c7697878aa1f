"""Match pandas and xarray values by their labels, or refuse. Never by position."""

from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coarea.errors import ModelError
from coarea.model.program import Program

if TYPE_CHECKING:
    from pandas import Index

_REMEDY = "Give them the same labels, or pass `.to_numpy()` to match by position."


class Axis(NamedTuple):
    name: str | None
    labels: "Index | None"
    length: int


def axes(value: Any) -> list[Axis]:
    """No axes if it is neither of pandas nor of xarray."""
    if _is_xarray(value):
        return [Axis(x, value.indexes.get(x), length) for x, length in value.sizes.items()]
    if hasattr(value, "iloc"):
        return [Axis(x.name if isinstance(x.name, str) else None, x, len(x)) for x in value.axes]
    return []


def aligned(value: Any, program: Program, quantity: Any, shape: tuple[int, ...], what: str) -> Any:
    """The value without its labels, arranged as the quantity is.

    As in the trace, a dimension with no labels of its own has 0, 1, 2, …
    """
    if not (own := axes(value)) or len(own) > len(shape):
        return value
    dims = program.dims.get(quantity, ()) if isinstance(quantity, str) else ()
    last = range(len(shape) - len(own), len(shape))
    places = [dims.index(x.name) if x.name in dims else i for x, i in zip(own, last, strict=True)]
    array = np.asarray(value)
    for index, (axis, place) in enumerate(zip(own, places, strict=True)):
        dim = dims[place] if dims else None
        is_other = (
            axis.labels is None and axis.name != dim and all(map(_is_given, (axis.name, dim)))
        )
        if is_other or places.count(place) > 1:
            raise ModelError(
                f"{what} has the dimensions {[x.name for x in own]}, and the quantity has "
                f"{list(dims)}. Rename them, or pass `.to_numpy()` to match by position."
            )
        if axis.labels is not None:
            wanted = program.coords.get(dim or "", np.arange(shape[place]))
            if (order := label_order(axis.labels, wanted)) is None:
                raise ModelError(
                    f"{what} has the labels {_listed(axis.labels)}, and the quantity has "
                    f"{_listed(wanted)}. {_REMEDY}"
                )
            array = array.take(order, index)
    lengths = dict(zip(places, array.shape, strict=True))
    return array.transpose(np.argsort(places)).reshape(
        [lengths.get(i, 1) for i in range(len(shape))]
    )


def align_together(values: list[Any]) -> list[Any]:
    """Put axes that are the same in the order of the first of them."""
    done, labelled = list(values), list[Any]()
    for index, value in enumerate(values):
        if axes(value):
            done[index] = reduce(_like, labelled, value)
            labelled.append(done[index])
    return done


def data_axes(value: Any) -> list[Axis]:
    """The columns of a table may be variables, and not a dimension."""
    return axes(value)[:1] if hasattr(value, "columns") else axes(value)


def _like(value: Any, earlier: Any) -> Any:
    are_arrays = all(_is_xarray(x) and hasattr(x, "dtype") for x in (value, earlier))
    if are_arrays and set(value.dims) == set(earlier.dims):
        value = value.transpose(*earlier.dims)
    for index, axis in enumerate(axes(value)):
        others = [x for x in axes(earlier) if x.labels is not None]
        others = [x for x in others if axis.name and x.name == axis.name] or others
        if axis.labels is None:
            continue
        orders = [label_order(axis.labels, x.labels) for x in others]
        if (order := next((x for x in orders if x is not None), None)) is not None:
            value = (
                value.isel({axis.name: order}) if _is_xarray(value) else value.take(order, index)
            )
        elif index < len(data_axes(value)):
            for other in data_axes(earlier):
                _require_distinct(axis, other)
    return value


def _require_distinct(axis: Axis, other: Axis) -> None:
    """Labels that differ must belong to different dimensions."""
    are_named_apart = axis.name and other.name and axis.name != other.name
    if other.labels is not None and axis.length == other.length and not are_named_apart:
        raise ModelError(
            f"Two arguments of the model have {axis.length} elements with different labels: "
            f"{_listed(other.labels)} and {_listed(axis.labels)}. {_REMEDY} If they are "
            "different dimensions, give each its own name."
        )


def label_order(labels: Any, wanted: Any) -> np.ndarray | None:
    """Where each wanted label is; None unless they are the same labels."""
    from pandas import Index

    labels, wanted = labels.to_flat_index(), Index(wanted).to_flat_index()
    if labels.equals(wanted):
        return np.arange(len(labels))
    if len(labels) != len(wanted) or not (labels.is_unique and wanted.is_unique):
        return None
    order = labels.get_indexer(wanted)
    return order if (order >= 0).all() else None


def _is_xarray(value: Any) -> bool:
    return hasattr(value, "isel") and hasattr(value, "indexes")


def _is_given(name: str | None) -> bool:
    """And not made up by a library, as "dim_0" is."""
    return name is not None and "dim_" not in str(name)


def _listed(labels: Any) -> str:
    return f"[{', '.join(map(repr, labels[:5].tolist()))}{', …' * (len(labels) > 5)}]"
