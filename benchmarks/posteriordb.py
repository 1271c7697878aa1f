"""Load posteriordb's programs, time their gradients against stanli's, and compare posteriors.

python -m benchmarks.posteriordb FOLDER [--means | --race | --load-only] [NAME ...]

FOLDER is `posterior_database` in a checkout of stan-dev/posteriordb.
"""

import argparse
import json
import time
import timeit
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import stanli
from arviz_stats.base import array_stats

import coarea
from coarea.compilation import compiled, on_cpu
from coarea.target.density import Density


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def posteriors(folder):
    """For each program, its first posterior whose data are at hand. Those with draws go first."""
    found = {}
    for path in sorted((folder / "posteriors").glob("*.json")):
        entry = json.loads(path.read_text())
        data = folder / "data" / "data" / f"{entry['data_name']}.json.zip"
        draws = folder / "reference_posteriors" / "draws" / "draws" / f"{entry['name']}.json.zip"
        found.setdefault(entry["model_name"], []).append((data, draws))
    return {
        name: min(options, key=lambda files: [not file.exists() for file in files])
        for name, options in sorted(found.items())
    }


def seconds_each(function):
    once = max(timeit.timeit(function, number=2) / 2, 1e-6)
    number = max(int(0.01 / once), 1)
    return min(timeit.repeat(function, number=number, repeat=5)) / number


def gradients(density, point, count):
    """In a compiled loop, as the sampler takes them."""

    def step(_, x):
        value, gradient = jax.value_and_grad(density.log_unconstrained)(x)
        return x + 1e-300 * (gradient + value)

    return jax.lax.fori_loop(0, count, step, point)


def gradient_times(model, path, data):
    """Seconds for coarea and for stanli, less what it costs Python to call stanli."""
    with warnings.catch_warnings(action="ignore"):
        stan = stanli.Model(stan_file=path, data=data)
    empty = stanli.Model(stan_code="parameters { real x; } model { target += x; }")
    density, rng = on_cpu(Density.of(model)), np.random.default_rng(1)
    executable = compiled(gradients, density, np.zeros(density.layout.size), 1)
    for attempt in range(100):
        theirs = point = rng.uniform(-1, 1, density.layout.size) * (0.5, 2)[attempt % 2]
        if not all(parameter.elementwise for parameter in density.layout):
            values = density.values(point)
            theirs = stan.unconstrain(
                {x.name: np.ravel(values[x.name], "F") for x in density.layout}
            )
        with suppress(RuntimeError):
            if np.isfinite([stan.log_prob_grad(theirs)[0], *executable(density, point, 1)]).all():
                break
    overhead = seconds_each(lambda: empty.log_prob_grad(point[:1]))
    reference = seconds_each(lambda: stan.log_prob_grad(theirs))
    count = int(np.clip(0.005 / reference, 1, 1000))
    ours = seconds_each(lambda: executable(density, point, count).block_until_ready()) / count
    return ours, reference, overhead


def largest_error(model, draws):
    """Among the posterior means, in Monte Carlo errors of the difference."""
    posterior = coarea.sample(model, seed=1, progress=False).posterior
    errors = []
    for label in draws[0]:
        name, _, index = label.rstrip("]").partition("[")
        ours = posterior[name].values[:, :, *(int(i) - 1 for i in index.split(",") if i)]
        theirs = np.array([chain[label] for chain in draws])
        error = np.hypot(array_stats.mcse(ours), array_stats.mcse(theirs))
        errors.append(abs(ours.mean() - theirs.mean()) / error)
    return max(errors), len(errors)


def race(model, path, data):
    """Seconds, compiling included, and the least effective draws of spread-out elements."""
    from benchmarks.against_mici import effective_draws
    from benchmarks.samplers import CHAINS, stacked

    names, results = model.program.parameters, []
    stan = stanli.Model(stan_file=path, data=data, fast_math=True)
    for sampler in ("coarea", "Stan"):
        start = time.perf_counter()
        if sampler == "coarea":
            posterior = coarea.sample(model, chains=CHAINS, seed=1, progress=False).posterior
            seconds, draws = time.perf_counter() - start, [posterior[x].values for x in names]
        else:
            fit = stan.sample(chains=CHAINS, seed=1, refresh=0)
            seconds, draws = time.perf_counter() - start, [fit.draws(x) for x in names]
        draws = [stacked([x]) for x in draws]
        ess = effective_draws(stacked(x[..., :: -(-x.shape[2] // 100)] for x in draws))
        results.append(f"{sampler} {seconds:.1f} s, ESS {ess:.0f}, {ess / seconds:.2f} a second")
    return "; ".join(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--means", action="store_true", help="sample, and compare with the draws")
    parser.add_argument("--race", action="store_true", help="sample with coarea and with Stan")
    parser.add_argument("--load-only", action="store_true")
    options = parser.parse_intermixed_args()
    loads, ratios = [], []
    for name, (data_file, draws_file) in posteriors(options.folder).items():
        if (options.names and name not in options.names) or (
            options.means and not draws_file.exists()
        ):
            continue
        if not data_file.exists():
            print(f"{name:50} has no data here")
            continue
        path, data = options.folder / "models" / "stan" / f"{name}.stan", unzipped(data_file)
        start = time.perf_counter()
        try:
            model = coarea.from_stan(path, data)
        except coarea.ModelError as error:
            print(f"{name:50} refused: {error}", flush=True)
            continue
        loads.append(time.perf_counter() - start)
        line = f"{name:50} loads in {loads[-1]:5.2f} s"
        if options.means:
            line += ", worst mean is {:.1f} errors off, of {}".format(
                *largest_error(model, unzipped(draws_file))
            )
        elif options.race:
            line += f", {race(model, path, data)}"
        elif not options.load_only:
            ours, theirs, overhead = gradient_times(model, path, data)
            ratios.append(ours / max(theirs - overhead, 1e-7))
            line += f", gradient {1e6 * ours:9.2f} µs, stanli {1e6 * ours / ratios[-1]:9.2f} µs"
            line += f", ratio {ratios[-1]:.2f}"
        print(line, flush=True)
    print(f"{len(loads)} match stanli.")
    print(f"Loading: median {np.median(loads):.2f} s, most {max(loads):.1f} s.")
    if ratios:
        print(
            f"Gradient time over stanli's: median {np.median(ratios):.2f}, most {max(ratios):.2f}."
        )


if __name__ == "__main__":
    main()
