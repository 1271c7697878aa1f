"""The free energy of a dimer's length, alone and in a solvent that presses it together.

Particles in a plane repel each other with the Weeks-Chandler-Andersen potential, inside a round
container. The dimer's bond has a compact and a stretched state. Energies are in units of kT.
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import coarea

COUNT, RADIUS, CONTACT = 12, 2.1, 2 ** (1 / 6)
GRID = np.linspace(0.95, 2.45, 16)
# Every pair but the dimer's own, which is the first.
REPELS = np.triu(np.ones((COUNT, COUNT), bool), 1)
REPELS[0, 1] = False


def bond(length):
    return 6 * (1 - ((length - CONTACT - 0.55) / 0.55) ** 2) ** 2


def log_density(p):
    x, y = p["positions"]
    squares = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2
    sixth = jnp.where(REPELS & (squares < CONTACT**2), squares, CONTACT**2) ** -3
    wall = 10 * jnp.sum(jnp.maximum((x**2 + y**2) / RADIUS - RADIUS, 0) ** 2)
    return -jnp.sum((2 * sixth - 1) ** 2) - wall - bond(p["length"])


SOLUTION = coarea.from_log_density(
    log_density,
    {"positions": (2, COUNT)},
    derived={"length": lambda p: jnp.linalg.norm(p["positions"][:, 0] - p["positions"][:, 1])},
)


def main():
    result = coarea.free_energy(SOLUTION, "length", GRID, seed=1, draws=100)
    # Alone, the dimer gains entropy with its length, as the circle on which one end lies grows.
    alone = bond(GRID) - np.log(GRID)
    alone += np.log(np.trapezoid(np.exp(-alone), GRID))
    shift = (result.free_energy.values - alone)[[2, -3]]
    print(f"The solvent costs the stretched state {shift[1] - shift[0]:.2f} kT.")
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    ax = coarea.plots.profile(result, ax=figure.subplots(), label="in the solvent")
    ax.plot(GRID, alone, "k:", label="alone")
    ax.legend(frameon=False)
    figure.savefig("dimer.png", dpi=150)
    print("Saved dimer.png.")


if __name__ == "__main__":
    main()
