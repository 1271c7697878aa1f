"""Each built-in function, in each signature, gives Stan's result and rejects what Stan rejects.

The reference is stanli with its stand-ins. Set COAREA_ALL_SIGNATURES=1 to try every combination
of types; otherwise a function with many has each type once in each place.
"""

import os
import re

import numpy as np
import pytest

from coarea.frontends.stan.library import builtin, cumulative, domains, multivariate, univariate
from tests.frontends.stan.calls import POINTS, REJECTED, Call, digest, signatures

SIGNATURES = signatures()
TRIES_ALL = bool(os.environ.get("COAREA_ALL_SIGNATURES"))
GROUPS = [sorted(SIGNATURES)[start::4] for start in range(4)]


def chosen(name):
    listed = SIGNATURES[name]
    if TRIES_ALL or len(listed) <= 8:
        return listed
    seen, found = set(), []
    for number in np.random.default_rng(0).permutation(len(listed)):
        if places := set(enumerate(listed[number])) - seen:
            seen |= places
            found.append(listed[number])
    return found


def is_exempt(call, point, ours):
    """Where CmdStan 2.39 showed that the reference is wrong, or where stanli has no result."""
    name, kinds = call.name, call.kinds
    if re.match("inv_wishart|lkj_corr", name) and len(point[0]) != len(point[0].T):
        return ours is REJECTED  # stanli gives a number for matrices that are not square.
    if ours is REJECTED:
        # stanli does not compare these sizes. CmdStan does.
        return call.variant > 0 and bool(
            re.match("quad_form_diag|diag_p|csr_|binomial_logit_glm", name)
        )
    return (
        call.is_far_out(point)
        # Stan counts log y! once for all rows, and takes a product of no factors from 0 for 0.
        or (name == "poisson_log_glm_lpmf" and kinds[0] == "i")
        or (name == "falling_factorial" and (point[0] == 0).any() and (point[1] == 0).any())
        # Stan has a value there, but raises an error over its slope.
        or (name == "gamma_q" and (point[1] == 0).any())
        # Stan raises an error for some empty parts, and stanli for a row that serves many outcomes.
        or (name in ("block", "segment", "sub_col", "sub_row") and not ours.size)
        or ("_glm_" in name and "r" in kinds[1:3] and name != "normal_id_glm_lpdf")
    )


def differences(call, results, block):
    """Each point at which coarea's result or slope is not Stan's, in words."""
    pairs = zip(call.points, results, call.stan(block), strict=True)
    for number, (point, (ours, slope), (stans, stans_slope)) in enumerate(pairs):
        value = np.nan if ours is REJECTED else digest(np.asarray(ours))
        if not (np.isfinite(value) or np.isfinite(stans)) or is_exempt(call, point, ours):
            continue
        if not np.isclose(value, stans, rtol=1e-7, atol=1e-9):
            yield f"{call} at {point}: {value} for {stans}. {stans_slope}"
        elif slope is not None and number < POINTS // 2 and np.isfinite(stans_slope).all():
            slope, stans_slope = (call.along_domain(point, x) for x in (slope, stans_slope))
            limit = 1e-3 if re.search("cdf|probit|gamma_[pq]", call.name) else 1e-6
            if not np.allclose(
                slope, stans_slope, 0, limit * (1 + abs(stans_slope).max(initial=0))
            ):
                yield f"{call} at {point}: the slope {slope} for {stans_slope}"


def can_reject(name):
    """Only then do parameters take a path that `test_library.py` does not cover."""
    has_domain = name in domains._OF_NUMBERS | domains._OF_CONTAINERS
    return has_domain or re.search("_(lp[dm]f|lc?cdf)$|cholesky", name)


def on_data(call, block="generated quantities"):
    block = "transformed data" if call.name.startswith("linspaced") else block
    return differences(call, [(call.on_data(x), None) for x in call.points], block)


def test_the_table_has_every_function():
    families = [*univariate.FAMILIES, *multivariate.FAMILIES, *builtin.REGRESSIONS]
    assert builtin.FUNCTIONS.keys() <= SIGNATURES.keys()
    assert [x for x in families if not {f"{x}_lpdf", f"{x}_lpmf"} & SIGNATURES.keys()] == []
    tails = {f"{x}_{suffix}" for x in cumulative.TAILS for suffix in ("cdf", "lcdf", "lccdf")}
    assert tails <= SIGNATURES.keys()


def test_functions_whose_domain_or_result_is_easily_mistaken():
    pattern = "binary_log|lchoose|lbeta|lmultiply|rising|to_matrix|uniform_l|pareto_type_2_lc|lkj"
    calls = [Call(x, SIGNATURES[x][0], 0) for x in SIGNATURES if re.match(pattern, x)]
    assert [x for call in calls for x in on_data(call)] == []


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS, ids=range(4))
def test_each_signature_on_data(names):
    calls = [
        Call(name, kinds, variant)
        for name in names
        for number, kinds in enumerate(chosen(name))
        for variant in ([0, 1 + number % 3] if len(SIGNATURES[name]) <= 8 else [number % 4])
    ]
    assert [x for call in calls for x in on_data(call)] == []


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS, ids=range(4))
def test_each_function_on_parameters(names):
    calls = [
        Call(name, kinds, 0)
        for name in names
        if TRIES_ALL or can_reject(name)
        for kinds in (chosen(name) if TRIES_ALL else SIGNATURES[name][:1])
        if any(x[-1] != "i" for x in kinds) and not name.startswith("linspaced")
    ]
    assert [x for call in calls for x in differences(call, call.on_parameters(), "model")] == []
