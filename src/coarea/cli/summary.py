"""The table that `coarea sample` prints."""

from collections.abc import Iterator
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from xarray import DataTree

_MAX_ELEMENTS = 20
_MAX_ROWS = 200


def elements(draws: Any) -> Iterator[tuple[list[int], np.ndarray]]:
    """In Stan's order, in which the first index runs fastest, and counted from 1."""
    for backwards in product(*map(range, draws.shape[:1:-1])):
        index = backwards[::-1]
        yield [i + 1 for i in index], draws[:, :, *index]


@np.errstate(all="ignore")
def summary(trace: "DataTree") -> str:
    from pandas import DataFrame

    from coarea.sampling.mixing import bulk_ess, rhat

    variables = {str(name): x.values for name, x in trace["posterior"].data_vars.items()}
    rows: dict[str, dict[str, str]] = {}
    for name, variable in variables.items():
        for index, draws in islice(elements(variable), min(_MAX_ELEMENTS, _MAX_ROWS - len(rows))):
            draws = draws.astype(float)
            varies = np.isfinite(draws).all() and np.ptp(draws) > 1e-9 * abs(draws).max()
            is_judged = varies and draws.shape[1] >= 4
            rows[f"{name}{index or ''}".replace(" ", "")] = {
                "mean": f"{draws.mean():.4g}",
                "sd": f"{draws.std():.3g}",
                "5%": f"{np.quantile(draws, 0.05):.4g}",
                "95%": f"{np.quantile(draws, 0.95):.4g}",
                "ess_bulk": f"{bulk_ess(draws[..., None])[0]:.0f}" if is_judged else "",
                "r_hat": f"{rhat(draws[..., None])[0]:.2f}" if is_judged else "",
            }
    stats = trace["sample_stats"]
    lines = [DataFrame.from_dict(rows, orient="index").to_string(), ""]
    if hidden := sum(x[0, 0].size for x in variables.values()) - len(rows):
        lines.append(f"{hidden:,} more elements are not shown.")
    lines.append(
        f"{stats.sizes['chain']} × {stats.sizes['draw']:,} draws with seed {trace.attrs['seed']}, "
        f"of which {int(stats['diverging'].sum())} diverged."
    )
    if trace.attrs["constraints"]:
        lines.append(f"Constraints: {trace.attrs['constraints']}.")
    return "\n".join(lines)
