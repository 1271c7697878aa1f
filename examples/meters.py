"""Reconcile the meters of a flow network, and find the faulty one.

A hot and a cold stream mix, and the mixture splits in two. Mass is conserved at both nodes, and
heat at the mixer, which is not linear. The readings are made up: the true flows are 30, 70, 100, 40
and 60 kg/s, and the meter of the hot one reads 8 too high.
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import coarea

# The reading and its standard deviation, in kg/s or °C.
METERS = {
    "hot": (38.2, 1.0),
    "cold": (69.4, 1.0),
    "mixed": (100.9, 1.5),
    "left": (39.5, 1.0),
    "right": (60.3, 1.0),
    "t_hot": (90.2, 0.3),
    "t_cold": (19.9, 0.3),
    "t_mixed": (41.1, 0.3),
}


def balances(p):
    heat = p["hot"] * p["t_hot"] + p["cold"] * p["t_cold"] - p["mixed"] * p["t_mixed"]
    return jnp.array([p["hot"] + p["cold"] - p["mixed"], p["mixed"] - p["left"] - p["right"], heat])


def network(meters):
    model = coarea.from_log_density(lambda p: 0.0, dict.fromkeys(METERS, ())).constrain(balances)
    for name in meters:
        model = model.constrain(name, METERS[name][0], scale=METERS[name][1])
    return model


def main():
    report = coarea.conflict(network(METERS), seed=1)
    print(report)
    faulty = min(METERS, key=lambda name: report.constraints[name].p_value_given_others)
    flows = coarea.sample(network([x for x in METERS if x != faulty]), seed=1).posterior
    print(f"The faulty meter is {faulty!r}: the others give {flows[faulty].mean():.1f}.")

    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    ax = figure.subplots()
    misses = np.array([(value - flows[x].values.ravel()) / sd for x, (value, sd) in METERS.items()])
    ax.errorbar(misses.mean(axis=1), list(METERS), xerr=2 * misses.std(axis=1), fmt="o")
    ax.axvline(0, color="0.6", lw=1)
    ax.set_xlabel("reading less reconciled value, in meter sds")
    figure.savefig("meters.png", dpi=150)
    print("Saved meters.png.")


if __name__ == "__main__":
    main()
