"""A molecule with very stiff bonds is not the same as one with rigid bonds.

Three atoms of equal mass are joined by two bonds of unit length, with no other force. Stiff
springs give the conditional measure: the cosine c of the bond angle is uniform, and E[c²] = 1/3.
Rigid rods, as molecular dynamics simulates them, give the surface measure: the density of c is
proportional to √(1 - c²/4), and E[c²] = 0.3210.
"""

import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from matplotlib.figure import Figure

import coarea

TRIMER = coarea.from_log_density(
    # A trap on the centre of mass removes the free translation, and nothing else.
    lambda p: -1.5 * jnp.sum(p["atoms"].mean(axis=0) ** 2),
    {"atoms": (3, 3)},
    derived={
        "bonds": lambda p: p["atoms"][::2] - p["atoms"][1],
        "lengths": lambda p: jnp.linalg.norm(p["bonds"], axis=1),
        "cosine": lambda p: p["bonds"][0] @ p["bonds"][1] / p["lengths"].prod(),
    },
)
MOLECULES = {
    "stiff springs": (TRIMER.constrain("lengths", 1.0, scale=1e-3), lambda c: np.ones_like(c)),
    "rigid rods": (
        TRIMER.constrain("lengths", 1.0, measure="surface"),
        lambda c: np.sqrt(1 - c**2 / 4),
    ),
}


def main():
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    ax, grid = figure.subplots(), np.linspace(-1, 1, 201)
    for name, (model, shape) in MOLECULES.items():
        cosine = coarea.sample(model, draws=40_000, seed=1).posterior["cosine"].values
        print(f"{name}: E[c²] = {np.mean(cosine**2):.4f} ± {array_stats.mcse(cosine**2):.4f}")
        density, edges = np.histogram(cosine, 12, (-1, 1), density=True)
        (dots,) = ax.plot((edges[1:] + edges[:-1]) / 2, density, "o", label=name)
        ax.plot(grid, shape(grid) / np.trapezoid(shape(grid), grid), color=dots.get_color())
    ax.set(xlabel="cosine of the bond angle", ylabel="density (lines are exact)")
    ax.legend(frameon=False)
    figure.savefig("trimer.png", dpi=150)
    print("Saved trimer.png.")


if __name__ == "__main__":
    main()
