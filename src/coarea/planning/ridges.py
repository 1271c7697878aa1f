"""Find straight lines along which a density is level, as along the mean of spatial effects."""

import numpy as np
from scipy.linalg import block_diag

from coarea.geometry.rank import row_sizes
from coarea.planning.gaussian import Gaussian
from coarea.planning.probe import Probe
from coarea.planning.starts import Starts

# In a larger model, the elements of a large parameter are tried only all together.
_SMALL_MODEL, _SMALL_PARAMETER = 200, 10
# In widths. A prior that is proper, however vague, has fallen by here.
_LEAP = 1e9


def level_directions(
    probe: Probe, gaussian: Gaussian, rng: np.random.Generator, basis: np.ndarray
) -> np.ndarray:
    """The combinations of the columns of `basis` that no gradient has a part in, as columns."""
    size = basis.shape[1]
    count = size + size // 4 + 16
    heights, slopes = probe.log_density(gaussian.draw(rng, count, np.resize([1.0, 5.0], count)))
    # A uniform prior between walls has no gradient either.
    if not np.isfinite(heights).all():
        return np.zeros((size, 0))
    slopes = slopes @ basis
    return _null_space(slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300))


@np.errstate(all="ignore")
def ridges(starts: Starts) -> np.ndarray:
    """The directions, as rows, of lines whose points neither density nor constraint tells apart."""
    landscape, rng = starts.landscape, np.random.default_rng(0)
    probe, layout = landscape.probe, landscape.density.layout
    # Bounded coordinates are held, since the line of non-centred effects turns with their scale.
    widths = _widths(starts)
    gaussian = landscape.gaussian._replace(
        centres=starts.points[:1], scale=widths * ~layout.bounded
    )
    basis = _candidates(starts)
    if landscape.density.has_open_loop or not basis.size:
        return np.zeros((0, probe.size))
    directions = basis @ level_directions(probe, gaussian, rng, basis)
    sizes = row_sizes(landscape.survey.jacobians)
    if directions.size and probe.n_rows:
        jacobians = probe.rows(gaussian.draw(rng, 4, 1.0))[1]
        slopes = np.array([(jacobians @ x[:, None])[..., 0] / sizes for x in directions.T])
        slopes = np.where(np.abs(slopes) < 1e100, slopes, 0.0)
        directions = directions @ _null_space(slopes.reshape(len(slopes), -1).T)

    def is_level(direction: np.ndarray) -> bool:
        line = starts.points[0] + np.outer([0, 1, -1, 1e-4, -1e-4], _LEAP * direction)
        residuals, _, scales = probe.rows(line)
        rows = np.hstack([residuals / sizes, np.log(scales + 1e-300)])
        return np.ptp(np.column_stack([probe.log_density(line)[0], rows]), axis=0).max() < 1e-3

    # If the first few are not level, the gradients only happened to be parallel, as for a tilt.
    is_any = any(map(is_level, directions.T[:4]))
    return directions.T[[is_any and is_level(x) for x in directions.T]]


def _widths(starts: Starts) -> np.ndarray:
    """The Gaussian's, unless it has shrunk into a funnel, where every line would seem level."""
    return np.maximum(starts.landscape.gaussian.scale, starts.points[:8].std(axis=0) / 100)


def _candidates(starts: Starts) -> np.ndarray:
    """Directions among the unbounded coordinates, each about one width long."""
    layout, scale = starts.landscape.density.layout, _widths(starts)
    blocks = []
    for parameter, where in zip(layout, layout.slices.values(), strict=True):
        widths = scale[where]
        if parameter.bounded or not len(widths):
            blocks.append(np.zeros((len(widths), 0)))
        elif layout.size <= _SMALL_MODEL or len(widths) <= _SMALL_PARAMETER:
            blocks.append(np.diag(widths))
        else:
            blocks.append(np.full((len(widths), 1), np.median(widths)))
    return block_diag(*blocks)


def _null_space(rows: np.ndarray) -> np.ndarray:
    squares, directions = np.linalg.eigh(rows.T @ rows)
    return directions[:, squares < 1e-13 * len(rows)]
