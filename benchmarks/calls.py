"""Every public function and command, through each front end, cold and compiled, at two sizes.

python -m benchmarks.calls [jax | numpyro | pymc | stan | others | processes ...]

The model has k positive rates with a count for each, and their harmonic mean is constrained.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import coarea
from coarea import compilation
from tools.install import EXAMPLE

SIZES = 4, 40
STAN = """
data { int K; array[K] int counts; }
parameters { vector<lower=0>[K] rate; }
transformed parameters { real harmonic = 1 / mean(inv(rate)); }
model { rate ~ gamma(6, 2); counts ~ poisson(rate); }
"""


def counts_of(size):
    return np.random.default_rng(size).poisson(3.0, size)


def with_jax(counts, _):
    return coarea.from_log_density(
        lambda p: dist.Gamma(6.0, 2.0).log_prob(p["rate"]).sum(),
        {"rate": len(counts)},
        supports={"rate": dist.constraints.positive},
        derived={"harmonic": lambda p: 1 / (1 / p["rate"]).mean()},
        log_likelihood=lambda p: dist.Poisson(p["rate"]).log_prob(counts),
    )


def with_numpyro(counts, _):
    def model():
        rate = numpyro.sample("rate", dist.Gamma(6.0, 2.0).expand(counts.shape))
        numpyro.deterministic("harmonic", 1 / (1 / rate).mean())
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    return coarea.from_numpyro(model)


def with_pymc(counts, _):
    import pymc as pm

    with pm.Model() as model:
        rate = pm.Gamma("rate", 6, 2, shape=counts.shape)
        pm.Deterministic("harmonic", 1 / (1 / rate).mean())
        pm.Poisson("counts", rate, observed=counts)
    return coarea.from_pymc(model)


def stan_files(counts, folder):
    (folder / "rates.stan").write_text(STAN)
    (folder / "rates.json").write_text(json.dumps({"K": len(counts), "counts": counts.tolist()}))
    return folder / "rates.stan", folder / "rates.json"


def with_stan(counts, folder):
    return coarea.from_stan(*stan_files(counts, folder))


FRONT_ENDS = {"jax": with_jax, "numpyro": with_numpyro, "pymc": with_pymc, "stan": with_stan}


def analyses(front_end, size, folder):
    def build():
        return FRONT_ENDS[front_end](counts_of(size), folder)

    model = build()
    fixed = model.constrain("harmonic", 2.6)
    trace = coarea.sample(fixed, seed=1)
    return {
        "building": build,
        "sample": lambda: coarea.sample(fixed, seed=1),
        "optimize": lambda: coarea.optimize(fixed, seed=1),
        "reweight": lambda: coarea.reweight(trace, fixed, fixed.with_measure("surface")),
        "check": lambda: coarea.check(fixed, seed=1),
        "compare": lambda: coarea.compare(fixed, seed=1),
        "conflict": lambda: coarea.conflict(fixed, seed=1),
        "free_energy": lambda: coarea.free_energy(model, "harmonic", np.arange(2, 4, 0.2), seed=1),
        "set_prior": lambda: model.set_prior("harmonic", dist.LogNormal(1.0, 0.1)),
    }


def others(size):
    """What takes no model, or only a result."""
    model = with_jax(counts_of(size), None)
    report = coarea.compare(model.constrain("harmonic", 2.6), seed=1)
    profile = coarea.free_energy(model, "harmonic", np.arange(2, 4, 0.2), seed=1)
    soft, plots = model.constrain("harmonic", 2.6, scale=0.1), coarea.plots
    terms = (
        coarea.log_gram(lambda x: 1 / (1 / x).mean()),
        coarea.log_jacobian(lambda x: x / x.sum() + x),
    )
    gram, jacobian = (jax.jit(jax.grad(term)) for term in terms)

    def drawn(plot, *arguments, **options):
        return lambda: plot(*arguments, **options).figure.canvas.draw()

    return {
        "log_gram": lambda: gram(np.ones(size)).block_until_ready(),
        "log_jacobian": lambda: jacobian(np.ones(size)).block_until_ready(),
        "convergence": drawn(plots.convergence, report),
        "marginals": drawn(plots.marginals, report),
        "level_set": drawn(plots.level_set, report.run("surface").trace, ["rate[0]", "rate[1]"]),
        "profile": drawn(plots.profile, profile),
        "prior": drawn(plots.prior, soft, seed=1),
    }


def processes(size, folder):
    """Each runs twice with JAX's compilation cache, which is empty the first time."""
    program, data = map(str, stan_files(counts_of(size), folder))
    shared = program, "--data", data, "--constrain", "harmonic = 2.6", "--seed", "1"

    def process(*arguments):
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, *arguments]
        return lambda: subprocess.run(command, env=environment, check=True, capture_output=True)

    def saving(name):
        return "--output", str(folder / name), "--force"

    return {
        "README": process("-c", EXAMPLE),
        "coarea sample": process("-m", "coarea", "sample", *shared, *saving("fit.nc")),
        "coarea check": process("-m", "coarea", "check", *shared),
        "coarea compare": process("-m", "coarea", "compare", *shared, *saving("figure.png")),
    }


def seconds(call):
    """With nothing compiled, and again."""
    compilation._compile.cache_clear()
    jax.clear_caches()
    marks = [time.perf_counter()]
    for _ in range(2):
        call()
        marks.append(time.perf_counter())
    return "{:.1f} / {:.1f}".format(*np.diff(marks))


def calls_of(name, size, folder):
    if name in FRONT_ENDS:
        return analyses(name, size, folder)
    return others(size) if name == "others" else processes(size, folder)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or [*FRONT_ENDS, "others", "processes"]:
            for size in SIZES:
                calls = calls_of(name, size, Path(scratch))
                if size == SIZES[0]:
                    print(f"| | k | {' | '.join(calls)} |")
                print(
                    f"| {name} | {size} | {' | '.join(map(seconds, calls.values()))} |", flush=True
                )
