"""Every public function and command, through each front end, cold and compiled, at two sizes.

python -m benchmarks.calls [front end ...]

The model has k positive rates with a count for each, and their harmonic mean is constrained.
"""

import json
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
from benchmarks.against_mici import time_process
from coarea import compilation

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


def seconds(front_end, size, folder):
    """Of each call with nothing compiled, and again. Imports are left out."""

    def build():
        return FRONT_ENDS[front_end](counts_of(size), folder)

    model = build()
    fixed = model.constrain("harmonic", 2.6)
    trace = coarea.sample(fixed, seed=1)
    calls = {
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
    results = {}
    for name, call in calls.items():
        compilation._compile.cache_clear()
        jax.clear_caches()
        marks = [time.perf_counter()]
        for _ in range(2):
            call()
            marks.append(time.perf_counter())
        results[name] = "{:.1f} / {:.1f}".format(*np.diff(marks))
    return results


def commands(size, folder):
    program, data = map(str, stan_files(counts_of(size), folder))
    shared = program, "--data", data, "--constrain", "harmonic = 2.6", "--seed", "1"
    outputs = {"sample": "fit.nc", "check": "", "compare": "figure.png"}
    for name, output in outputs.items():
        saving = ("--output", str(folder / output), "--force") if output else ()
        yield name, time_process("-m", "coarea", name, *shared, *saving)[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[2:3] and sys.argv[2].isdigit():
            print(json.dumps(seconds(sys.argv[1], int(sys.argv[2]), Path(scratch))))
            sys.exit()
        for front_end in sys.argv[1:] or [*FRONT_ENDS, "commands"]:
            for size in SIZES:
                if front_end == "commands":
                    cells = {x: f"{t:.1f}" for x, t in list(commands(size, Path(scratch)))}
                else:
                    command = [sys.executable, "-m", "benchmarks.calls", front_end, str(size)]
                    cells = json.loads(subprocess.check_output(command))
                print(
                    f"{front_end}, {size}:",
                    "; ".join(f"{x} {t}" for x, t in cells.items()),
                    flush=True,
                )
