"""Figures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.analysis.comparison import Comparison, Run
from coarea.analysis.statement import Statement
from coarea.arguments import seed_sequence
from coarea.errors import ModelError
from coarea.model.problem import Problem, require_model
from coarea.model.program import element_label
from coarea.model.quantity import unknown_name

try:
    from matplotlib import pyplot
except ImportError as error:
    raise ImportError('coarea.plots needs matplotlib: pip install "coarea[plots]"') from error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import Dataset, DataTree

# Told apart in grey and by colour-blind readers.
_COLOURS = {"conditional": "#0072B2", "surface": "#D55E00"}
_MARKERS = {"conditional": "o", "surface": "s"}
_LINES = {"conditional": "-", "surface": "--"}


def convergence(
    comparison: Comparison,
    parameter: str | None = None,
    statistic: str | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """A posterior "mean" or "sd" as the scale shrinks, with both rigid limits.

    Bars and bands are two Monte Carlo errors. By default it shows what the measure changes most.
    """
    if statistic not in (None, "mean", "sd"):
        raise ModelError(f"`statistic` must be 'mean' or 'sd', not {statistic!r}.")
    row, column = _most_changed(comparison, parameter)
    row = row if statistic is None else ("mean", "sd").index(statistic)
    ax = _axes(ax)
    for measure in comparison.measures:
        colour = _COLOURS[measure]
        runs = [comparison.run(measure, scale).moments for scale in comparison.scales]
        values, errors = np.array(runs)[:, :, row, column].T
        style: Any = {"marker": _MARKERS[measure], "ms": 5, "lw": 1.2, "color": colour}
        ax.errorbar(comparison.scales, values, 2 * errors, label=f"{measure}, soft", **style)
        if rigid := comparison.run(measure).moments:
            value, error = np.array(rigid)[:, row, column]
            ax.axhline(value, color=colour, ls="--", lw=1, label=f"{measure}, rigid")
            ax.axhspan(value - 2 * error, value + 2 * error, color=colour, alpha=0.15, lw=0)
    ax.set_xscale("log")
    ax.set_xticks(comparison.scales, [f"{scale:g}" for scale in comparison.scales])
    ax.set_xticks([], minor=True)
    ax.xaxis.set_inverted(True)
    ax.set_xlabel("scale of the soft constraint")
    ax.set_ylabel(
        f"posterior {('mean', 'sd')[row]} of {comparison.labels[column]}", parse_math=False
    )
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small")
    return ax


def marginals(
    comparison: Comparison,
    parameter: str | None = None,
    *,
    scale: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The marginal density of one element under each measure.

    `scale` is one of the comparison's, or 0 for rigid; the default is the model's own.
    """
    most_changed = _most_changed(comparison, None)[1]
    parameter = parameter or comparison.labels[most_changed]
    if scale is None:
        exists = all(comparison.run(measure).moments for measure in comparison.measures)
        scale = comparison.own_scale or (0.0 if exists else comparison.scales[-1])
    runs: list[Run] = [comparison.run(measure, scale) for measure in comparison.measures]
    draws = {x.measure: _columns(x.trace, [parameter], 1)[parameter] for x in runs if x.trace}
    if not draws:
        raise ModelError(f"There is no rigid distribution to draw. {runs[0].problems[0]}")
    pooled = np.concatenate(list(draws.values()))
    edges = np.linspace(np.quantile(pooled, 0.001), np.quantile(pooled, 0.999), 41)
    if np.ptp(edges) <= 1e-9 * np.abs(edges).max():
        raise ModelError(f"{parameter!r} is constant at this scale, so it has no density to draw.")
    ax = _axes(ax)
    for measure, values in draws.items():
        density = np.histogram(values, edges)[0] / np.diff(edges) / len(values)
        ax.stairs(density, edges, color=_COLOURS[measure], fill=True, alpha=0.15)
        ax.stairs(
            density, edges, color=_COLOURS[measure], ls=_LINES[measure], lw=1.4, label=measure
        )
    ax.set_xlabel(parameter, parse_math=False)
    ax.set_ylabel("density")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small")
    return ax


def level_set(
    trace: "DataTree", names: str | list[str], *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draws in two or three dimensions, which trace out the level set and its density.

    `names` are variables or elements, such as `"q"` or `["x", "q[0]"]`, with two or three
    elements in all. `style` goes to matplotlib's `scatter`.
    """
    columns = _columns(trace, [names] if isinstance(names, str) else list(names), 2, 3)
    ax = _axes(ax, "3d" if len(columns) == 3 else None)
    if (ax.name == "3d") != (len(columns) == 3):
        raise ModelError("Three elements need axes with projection='3d', and two need plain ones.")
    points = np.stack(list(columns.values()))
    points = points[:, :: -(-points.shape[1] // 4000)]
    defaults: dict[str, Any] = {"s": 5, "alpha": 0.25, "linewidths": 0, "rasterized": True}
    colour: dict[str, Any] = (
        {} if {"c", "color"} & style.keys() else {"color": _COLOURS["conditional"]}
    )
    ax.scatter(*points, **defaults | colour | style)
    for axis, label in zip("xyz", columns, strict=False):
        getattr(ax, f"set_{axis}label")(label, parse_math=False)
    # Shapes are true only on equal axes, but very unequal ranges suggest different units.
    ranges = np.ptp(points, axis=1)
    if ranges.max() < 5 * ranges.min():
        ax.set_aspect("equal")
    if ax.name == "3d":
        ax.locator_params(nbins=4)
    return ax


def profile(result: "Dataset", *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """What `free_energy` returns: a curve with a band of two standard errors, or contours.

    `style` goes to matplotlib's `plot` or `contourf`.
    """
    if "free_energy_se" not in getattr(result, "data_vars", ()):
        raise ModelError(
            f"This plot takes what `free_energy` returns, not {type(result).__name__}."
        )
    dims = list(map(str, result["free_energy"].dims))
    result, ax = result.sortby(dims), _axes(ax)
    energy, grid = np.ma.masked_invalid(result["free_energy"].values), [result[x] for x in dims]
    ax.set_xlabel(dims[0], parse_math=False)
    if len(dims) == 2:
        style.setdefault("levels", 12)
        contours = ax.contourf(*grid, energy.T, **style)
        ax.figure.colorbar(contours, ax=ax, label="free energy")
        ax.set_ylabel(dims[1], parse_math=False)
        return ax
    style.setdefault("marker", ".")
    (line,) = ax.plot(grid[0], energy, **style)
    band = 2 * result["free_energy_se"].values
    ax.fill_between(grid[0], energy - band, energy + band, color=line.get_color(), alpha=0.25, lw=0)
    ax.set_ylabel("free energy")
    return ax


def prior(
    model: Problem, name: str | None = None, *, seed: int | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The prior that a scalar was asked to have, the one it had, and the one it ends up with.

    `name` is that of a `set_prior` or of a soft constraint; the default is the last. The two
    priors are sampled for this, and one that is improper is left out.
    """
    require_model(model, "plots.prior")
    statement = Statement.of(model, name)
    before, after = statement.draws(seed_sequence(seed))
    shown = np.quantile(np.append(statement.wanted, after), [0.002, 0.998])
    if before is not None:
        # The old prior may be far wider than the others, which must stay visible.
        reach = shown + 1.5 * np.ptp(shown) * np.array([-1, 1])
        shown = np.append(shown, np.clip(np.quantile(before, [0.01, 0.99]), *reach))
    edges, ax = np.linspace(shown.min(), shown.max(), 61), _axes(ax)
    for label, draws, colour in (("had", before, "0.45"), ("ends up with", after, "#0072B2")):
        if draws is not None:
            density = np.histogram(draws, edges)[0] / np.diff(edges) / len(draws)
            ax.stairs(density, edges, color=colour, fill=True, alpha=0.35, label=label)
    places = np.linspace(edges[0], edges[-1], 401)[1:-1]
    ax.plot(places, statement.density(places), "--", color="#D55E00", label="asked for")
    ax.set_xlabel(statement.name, parse_math=False)
    ax.set_ylabel("prior density")
    ax.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small")
    return ax


def _axes(ax: "Axes | None", projection: str | None = None) -> "Axes":
    if ax is None:
        ax = pyplot.figure(figsize=(4.8, 3.6), layout="constrained").add_subplot(
            projection=projection
        )
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _most_changed(comparison: Comparison, parameter: str | None) -> tuple[int, int]:
    """The statistic and the element, among all or of `parameter`."""
    if not isinstance(comparison, Comparison):
        raise ModelError(
            f"This plot takes what `compare` returns, not {type(comparison).__name__}."
        )
    scale = comparison.scales[0]
    shift = (
        comparison.measure_shift()
        or comparison.measure_shift(comparison.scales[-1])
        or comparison.bias("conditional", scale)
    )
    if parameter is None:
        return shift.largest if shift else (0, 0)
    if parameter not in comparison.labels:
        raise unknown_name(parameter, comparison.labels)
    column = comparison.labels.index(parameter)
    return int(np.argmax(np.abs(shift.sizes[:, column]))) if shift else 0, column


def _columns(trace: Any, names: list[str], *counts: int) -> dict[str, np.ndarray]:
    if "posterior" not in getattr(trace, "children", ()):
        raise ModelError("Plots take a trace with a `posterior` group, as `sample` returns.")
    variables = trace["posterior"].data_vars
    columns: dict[str, np.ndarray] = {}
    for name in names:
        variable = name if name in variables else str(name).partition("[")[0]
        if variable not in variables:
            raise unknown_name(name, variables)
        values = variables[variable].values
        flat = values.reshape(values.shape[0] * values.shape[1], -1).T
        elements = {element_label(variable, values.shape[2:], i): x for i, x in enumerate(flat)}
        if name != variable and name not in elements:
            raise unknown_name(name, elements)
        columns |= elements if name == variable else {name: elements[name]}
    if len(columns) not in counts:
        raise ModelError(
            f"This plot takes {' or '.join(map(str, counts))} elements, but {names} has "
            f"{len(columns)}. Name single elements, such as {next(iter(columns), 'x[0]')!r}."
        )
    return columns
