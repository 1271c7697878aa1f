"""`free_energy` beside umbrella sampling with NumPyro's NUTS and pymbar.

python -m benchmarks.against_umbrella [problem ...]

The error is the root mean square, over the grid, of a centred profile's sd between seeds. That
forgives the umbrella's bins their bias. Its time to coarea's error follows from error² ∝ 1 / draws.
"""

import os
import sys
import time
from functools import partial

os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={os.cpu_count()}"
os.environ["PYMBAR_DISABLE_JAX"] = "1"

import jax
import numpy as np
from numpyro.infer.hmc import hmc
from pymbar import MBAR

import coarea
from benchmarks.problems import soft_log_density
from coarea.target.density import Density
from examples import butane, dimer

SEEDS, WARMUP, DRAWS = 3, 300, 1000
# The sd of a window's spring, in spacings of the grid; and the spacing of the windows.
SETTINGS = ((1.0, 2), (0.5, 1))


def chi_square():
    derived = {"square": lambda p: p["x"] @ p["x"]}
    model = coarea.from_log_density(lambda p: -0.5 * p["square"], {"x": 5}, derived=derived)
    return model, model, "square", np.linspace(2, 66, 24), 0


def butane_dihedral():
    """NUTS gets stiff springs for the bonds, which give the same profile."""
    rigid, stiff = (butane.CHAIN.constrain("lengths", 1.0, scale=x) for x in (None, 0.05))
    return rigid, stiff, "dihedral", butane.GRID[:-1], 2 * np.pi


PROBLEMS = {
    "chi-square": chi_square,
    "butane": butane_dihedral,
    "dimer": lambda: (dimer.SOLUTION, dimer.SOLUTION, "length", dimer.GRID, 0),
}


def umbrella(model, name, grid, period):
    log_density, size = soft_log_density(model)
    values, spacing = Density.of(model).values, grid[1] - grid[0]

    def offset(x, centre):
        return (x - centre + period / 2) % period - period / 2 if period else x - centre

    def potential(centre, width):
        return lambda q: 0.5 * (offset(values(q)[name], centre) / width) ** 2 - log_density(q)

    start, step = hmc(potential_fn_gen=potential)

    @partial(jax.pmap, in_axes=(0, 0, 0, None))
    def window(key, position, centre, width):
        def advance(state, _):
            state = step(state, (centre, width))
            return state, values(state.z)[name]

        state = start(position, WARMUP, model_args=(centre, width), rng_key=key)
        return jax.lax.scan(advance, state, length=WARMUP + DRAWS)[1][WARMUP:]

    def run(seed, width, stride):
        rng, cores = np.random.default_rng(seed), jax.device_count()
        centres = np.linspace(grid[0], grid[-1], -(-len(grid) // (stride * cores)) * cores)
        keys = jax.random.split(jax.random.key(seed), len(centres)).reshape(-1, cores)
        draws = np.ravel(
            [
                window(key, rng.uniform(-2, 2, (cores, size)), some, width * spacing)
                for key, some in zip(keys, centres.reshape(-1, cores), strict=True)
            ]
        )
        biases = 0.5 * (offset(draws, centres[:, None]) / (width * spacing)) ** 2
        mbar = MBAR(np.vstack([biases, 0 * draws]), [DRAWS] * len(centres) + [0])
        inside = np.abs(offset(draws, grid[:, None])) < spacing / 2
        return -np.log(inside @ mbar.weights()[:, -1])

    return run


def measure(run):
    """Seconds of the first call and of a later one, and the error."""
    profiles, seconds = [], []
    for seed in range(SEEDS):
        began = time.perf_counter()
        profile = np.asarray(run(seed))
        seconds.append(time.perf_counter() - began)
        profiles.append(profile - profile.mean())
    return seconds[0], np.mean(seconds[1:]), np.sqrt(np.var(profiles, axis=0, ddof=1).mean())


def row(problem):
    model, for_nuts, name, grid, period = PROBLEMS[problem]()
    cold, warm, error = measure(
        lambda seed: coarea.free_energy(model, name, grid, seed=seed, progress=False).free_energy
    )
    # Where the mean force has no variance, seeds agree, and what is left is the quadrature's error.
    error = max(error, 1e-3)
    run = umbrella(for_nuts, name, grid, period)
    results = [measure(partial(run, width=width, stride=stride)) for width, stride in SETTINGS]
    compiling = results[0][0] - results[0][1]
    _, seconds, theirs = min(results, key=lambda x: np.nan_to_num(x[1] * x[2] ** 2, nan=np.inf))
    needed = seconds * (WARMUP + DRAWS * (theirs / error) ** 2) / (WARMUP + DRAWS)
    return (
        f"| {problem} | {error:.3f} | {cold:.1f} | {warm:.1f} | {theirs:.3f} in {seconds:.1f} s "
        f"| {(compiling + needed) / cold:.1f} | {needed / warm:.1f} |"
    )


if __name__ == "__main__":
    print("| problem | error | cold, s | compiled, s | umbrella | ratio, cold | ratio, compiled |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for problem in sys.argv[1:] or PROBLEMS:
        print(row(problem), flush=True)
