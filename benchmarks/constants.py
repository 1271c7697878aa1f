"""Numbers that both sides of a benchmark share. Peers must not pay for importing JAX."""

import numpy as np

TILT = np.random.default_rng(0).standard_normal((20, 4))
CONCENTRATION = 50.0
CURVE_SCALE = 0.01
BONDS, STIFFNESS = 20, 2.0
