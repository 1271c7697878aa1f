"""The same models in PyMC and in NumPyro: the time to build one and sample it, cold and compiled.

python -m benchmarks.front_ends [parabola] [logistic] [groups]
"""

import subprocess
import sys
import time
import warnings

import jax.numpy as jnp
import numpy as np

import coarea

RNG = np.random.default_rng(0)
DESIGN, GROUP = RNG.standard_normal((2000, 10)), RNG.integers(40, size=2000)
OUTCOME = RNG.random(2000) < 1 / (1 + np.exp(-DESIGN[:, 0]))
HEIGHT = RNG.standard_normal(40)[GROUP] + RNG.standard_normal(2000)
REPEATS = 2


def with_numpyro(name):
    import numpyro
    import numpyro.distributions as dist

    def parabola():
        x, y = numpyro.sample("x", dist.Normal()), numpyro.sample("y", dist.Normal())
        numpyro.sample("seen", dist.Normal(y - x**2, 0.01), obs=1.0)

    def logistic():
        b = numpyro.sample("b", dist.Normal().expand([10]))
        numpyro.sample("seen", dist.Bernoulli(logits=DESIGN @ b), obs=OUTCOME)

    def groups():
        tau, sigma = (numpyro.sample(x, dist.HalfNormal()) for x in ("tau", "sigma"))
        b = numpyro.sample("b", dist.Normal(0, tau).expand([40]))
        numpyro.sample("seen", dist.Normal(b[GROUP], sigma), obs=HEIGHT)

    return lambda: coarea.from_numpyro({x.__name__: x for x in (parabola, logistic, groups)}[name])


def with_pymc(name):
    import pymc as pm

    with pm.Model() as model:
        if name == "parabola":
            x, y = pm.Normal("x"), pm.Normal("y")
            pm.Normal("seen", y - x**2, 0.01, observed=1.0)
        elif name == "logistic":
            pm.Bernoulli("seen", logit_p=DESIGN @ pm.Normal("b", shape=10), observed=OUTCOME)
        else:
            tau, sigma = pm.HalfNormal("tau"), pm.HalfNormal("sigma")
            pm.Normal("seen", pm.Normal("b", 0, tau, shape=40)[GROUP], sigma, observed=HEIGHT)
    return lambda: coarea.from_pymc(model)


def seconds(library, name):
    """To convert the model, for the first `sample`, and for the best of three more."""
    build = {"numpyro": with_numpyro, "pymc": with_pymc}[library](name)
    sample = coarea.sample
    import arviz_base  # noqa: F401  PyMC imports it anyway.

    marks = [time.perf_counter()]
    model = build() if name == "parabola" else build().constrain(lambda p: jnp.sum(p["b"]), 1.0)
    for _ in range(4):
        marks.append(time.perf_counter())
        sample(model, seed=1, progress=False)
    convert, first, *later = np.diff([*marks, time.perf_counter()])
    return convert, first, min(later)


def measured(library, name):
    command = [sys.executable, "-m", "benchmarks.front_ends", library, name]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(REPEATS)]
    return np.array(runs, float).min(axis=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] in (["pymc"], ["numpyro"]):
        print(*seconds(*sys.argv[1:]))
    else:
        print("| model | to convert, s | first `sample`, s | compiled `sample`, s |")
        print("|---|--:|--:|--:|")
        for name in sys.argv[1:] or ("parabola", "logistic", "groups"):
            pairs = zip(measured("pymc", name), measured("numpyro", name), strict=True)
            cells = " | ".join(f"{ours:.2f} / {theirs:.2f}" for ours, theirs in pairs)
            print(f"| {name} | {cells} |", flush=True)
