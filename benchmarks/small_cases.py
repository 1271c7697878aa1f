"""What `free_energy`, `set_prior` and `conflict` cost, as multiples of a cold `sample`.

python -m benchmarks.small_cases

Each figure is a whole process. `sample` gets the same model with the quantity constrained.
"""

import sys
import warnings

from benchmarks.against_mici import time_process

CALLS = ("sample", "free_energy", "set_prior", "conflict")
QUANTITIES = {
    "‖x‖², five normals": (5, lambda p: p["x"] @ p["x"]),
    "y − x²": (2, lambda p: p["x"][1] - p["x"][0] ** 2),
    "xy": (2, lambda p: p["x"].prod()),
}


def run(call, name):
    import numpy as np
    import numpyro.distributions as dist

    import coarea

    size, quantity = QUANTITIES[name]
    model = coarea.from_log_density(lambda p: -0.5 * p["x"] @ p["x"], {"x": size})
    if call == "free_energy":
        coarea.free_energy(model, quantity, np.linspace(0.5, 4, 15), seed=1)
    elif call == "set_prior":
        model.set_prior(quantity, dist.Gamma(2.0, 2.0))
    else:
        getattr(coarea, call)(model.constrain(quantity, 1.0), seed=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        run(*sys.argv[1:])
    else:
        print("| quantity | `sample`, s | `free_energy` | `set_prior` | `conflict` |")
        print("|---|--:|--:|--:|--:|")
        for name in QUANTITIES:
            first, *others = (
                time_process("-m", "benchmarks.small_cases", x, name)[0] for x in CALLS
            )
            print(f"| {name} | {first:.1f} | {' | '.join(f'{x / first:.1f}' for x in others)} |")
