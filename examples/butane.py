"""The free energy of the dihedral angle of a butane-like chain with rigid bonds.

Four beads have unit bonds, stiff bond angles and a torsion potential, all in units of kT. As the
limit of stiff springs, the profile is that potential exactly.
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import coarea

GRID = np.linspace(-np.pi, np.pi, 25)


def torsion(angle):
    return 1.2 * jnp.cos(angle) + 0.2 * jnp.cos(2 * angle) + 2.6 * jnp.cos(3 * angle)


def dihedral(p):
    first, middle, last = p["bonds"]
    before, after = jnp.cross(first, middle), jnp.cross(middle, last)
    return jnp.arctan2(p["lengths"][1] * first @ after, before @ after)


def log_density(p):
    directions = p["bonds"] / p["lengths"][:, None]
    bends = jnp.sum(directions[1:] * directions[:-1], axis=1) - np.cos(np.radians(66))
    # The trap on the centre of mass removes the free translation, and nothing else.
    return -100 * bends @ bends - torsion(p["dihedral"]) - 2 * jnp.sum(p["beads"].mean(axis=0) ** 2)


CHAIN = coarea.from_log_density(
    log_density,
    {"beads": (4, 3)},
    derived={
        "bonds": lambda p: jnp.diff(p["beads"], axis=0),
        "lengths": lambda p: jnp.linalg.norm(p["bonds"], axis=1),
        "dihedral": dihedral,
    },
)


def main():
    rigid = CHAIN.constrain("lengths", 1.0)
    result = coarea.free_energy(rigid, "dihedral", GRID, seed=1, draws=100)
    exact = torsion(GRID) + np.log(np.trapezoid(np.exp(-torsion(GRID)), GRID))
    print(
        f"The profile is within {np.abs(result.free_energy - exact).max():.3f} kT of the exact one."
    )
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    ax = coarea.plots.profile(result, ax=figure.subplots(), label="integrated mean force")
    ax.plot(GRID, exact, "k:", label="torsion potential")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    figure.savefig("butane.png", dpi=150)
    print("Saved butane.png.")


if __name__ == "__main__":
    main()
