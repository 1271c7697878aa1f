"""Each kind of finding, on models that should raise it and on models that should not."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import coarea
from tests.support import ellipse, flat, independent, margins, normal, parabola

REAL = dist.ImproperUniform(dist.constraints.real, (), ())
POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


def stated(transform, jacobian=False, **priors):
    def model():
        p = {name: numpyro.sample(name, prior) for name, prior in priors.items()}
        numpyro.sample("z", dist.Normal(4, 1), obs=transform(p))
        if jacobian:
            numpyro.factor("jacobian", coarea.log_jacobian(transform)(p))

    return coarea.from_numpyro(model)


def scale_of_data():
    sigma = numpyro.sample("sigma", POSITIVE)
    numpyro.sample("z", dist.Normal(), obs=jnp.log(sigma))
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, sigma)), sigma), obs=1.0)


def hierarchical():
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.deterministic("total", numpyro.sample("b", dist.Normal(0, sigma).expand((4,))).sum())


def log_x(p):
    return jnp.log(p["x"])


def polar(p):
    return jnp.stack([jnp.exp(p["x"]) * jnp.cos(3 * p["y"]), jnp.exp(p["x"]) * jnp.sin(3 * p["y"])])


def positive_table():
    return independent(x=dist.Exponential().expand((2, 3)))


CASES = {
    "no constraint": (lambda: normal(x=2), ""),
    "parabola": (lambda: coarea.from_numpyro(parabola).constrain("gap"), "many_to_one"),
    "sum of normals": (
        lambda: stated(lambda p: p["a"] + p["b"], a=dist.Normal(), b=dist.Normal()),
        "linear many_to_one",
    ),
    "product with flat priors": (
        lambda: stated(lambda p: p["a"] * p["b"], a=POSITIVE, b=dist.Gamma(2.0)),
        "many_to_one",
    ),
    "sum of positives": (
        lambda: positive_table().constrain(lambda p: p["x"].sum(), 1),
        "linear many_to_one",
    ),
    "sum of their logs": (
        lambda: positive_table().constrain(lambda p: log_x(p).sum()),
        "many_to_one",
    ),
    "mean on a simplex": (
        lambda: independent(w=dist.Dirichlet(np.ones(3))).constrain(lambda p: p["w"][1], 0.2),
        "linear many_to_one",
    ),
    "piecewise linear": (lambda: normal(x=2).constrain(lambda p: p["x"].max(), 1), "many_to_one"),
    "log with no prior": (lambda: stated(log_x, x=POSITIVE), "missing_jacobian bijection"),
    "log of a scale": (lambda: coarea.from_numpyro(scale_of_data), "missing_jacobian bijection"),
    "log as a soft constraint": (
        lambda: independent(x=POSITIVE).constrain(log_x, scale=1),
        "missing_jacobian bijection",
    ),
    "log on the surface": (
        lambda: independent(x=POSITIVE).constrain(log_x, scale=1, measure="surface"),
        "bijection",
    ),
    "log with its Jacobian": (lambda: stated(log_x, jacobian=True, x=POSITIVE), "bijection"),
    "log with a prior": (lambda: stated(log_x, x=dist.Exponential()), "bijection"),
    "log with a uniform prior": (lambda: stated(log_x, x=dist.Uniform(0, 99)), "bijection"),
    "beyond the prior": (lambda: stated(log_x, x=dist.Uniform()), "conflict bijection"),
    "far from the prior": (
        lambda: normal(x=2).constrain(lambda p: p["x"].sum(), 6, scale=0.5),
        "conflict linear many_to_one",
    ),
    "linear bijection": (lambda: stated(lambda p: 2 * p["x"], x=REAL), "linear bijection"),
    "cubic": (lambda: stated(lambda p: p["x"] ** 3 - 3 * p["x"], x=REAL), "many_to_one"),
    "winding": (
        lambda: stated(
            polar,
            x=dist.ImproperUniform(dist.constraints.interval(0, 2), (), ()),
            y=dist.ImproperUniform(dist.constraints.interval(-3, 3), (), ()),
        ),
        "many_to_one",
    ),
    "five readings": (
        lambda: normal(x=()).constrain(lambda p: jnp.exp(p["x"] * np.arange(5)), 2, scale=1),
        "over_identified",
    ),
    "margins": (
        lambda: positive_table().constrain(margins, [3, 7, 2, 3, 5]),
        "linear redundant many_to_one",
    ),
    "margins apart": (
        lambda: (
            normal(x=(2, 2)).constrain(lambda p: p["x"].sum(0)).constrain(lambda p: p["x"].sum(1))
        ),
        "linear many_to_one linear many_to_one redundant",
    ),
    "crossing": (lambda: normal(x=2).constrain(lambda p: p["x"].prod()), "singular many_to_one"),
    "near crossing": (lambda: normal(x=2).constrain(lambda p: p["x"].prod(), 0.1), "many_to_one"),
    "cone": (
        lambda: normal(x=3).constrain(lambda p: p["x"] ** 2 @ np.array([1, 1, -1])),
        "singular many_to_one",
    ),
    "square": (lambda: normal(x=2).constrain(lambda p: p["x"].sum() ** 2), "singular many_to_one"),
    "empty": (lambda: normal(x=(), y=()).constrain(ellipse, -1), "infeasible many_to_one"),
    "empty and soft": (
        lambda: normal(x=(), y=()).constrain(ellipse, -1, scale=0.01),
        "infeasible many_to_one",
    ),
    "tilted": (
        lambda: coarea.from_numpyro(hierarchical).constrain("total"),
        "tilted_prior linear many_to_one",
    ),
    "kept": (
        lambda: coarea.from_numpyro(hierarchical).constrain("total", keep="sigma"),
        "linear many_to_one",
    ),
    "unconfined": (lambda: independent(x=REAL), "improper"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_findings(case):
    model, kinds = CASES[case]
    report = coarea.check(model(), seed=1)
    assert [finding.kind for finding in report.findings] == kinds.split()
    faults = {"missing_jacobian", "singular", "infeasible", "tilted_prior", "improper", "conflict"}
    assert {finding.kind for finding in report.faults} == faults & set(kinds.split())
    assert all(finding.quantity in finding.message for finding in report.findings)


@pytest.mark.slow
def test_the_suggested_lines_run():
    model = coarea.from_numpyro(parabola)
    (finding,) = coarea.check(model.constrain("gap", 0.5, scale=0.1), seed=1).findings
    assert "As written, you have the distribution conditional on" in finding.message
    assert "½ log det G varies with a standard deviation of 0." in finding.message
    assert "missing" not in finding.message
    lines = [line.partition(": ")[2] for line in finding.message.splitlines()[1:]]
    assert lines.pop() == 'model.set_prior("gap", dist.Normal(0.5, 0.1))'
    assert [eval(line, {"model": model}).kinds for line in lines] == [
        "soft at scale 0.1, conditional",
        "soft at scale 0.1, surface",
    ]


def test_a_linear_map_is_offered_no_other_measure_and_its_rank_is_given():
    model = normal(x=3).constrain(lambda p: p["x"] - jnp.roll(p["x"], 1), scale=1.0)
    text = " ".join(finding.message for finding in coarea.check(model, seed=1).findings)
    assert "to 3 with rank 2, many to one" in text
    assert "surface" not in text


def test_the_gram_term_is_in_the_declared_parameters():
    model = positive_table().constrain(lambda p: jnp.sum(p["x"] ** 2), 1)
    assert "½ log det G is constant" in coarea.check(model, seed=1).findings[0].message


def test_a_report_prints_and_names_stay_text():
    report = coarea.check(flat(x=(), y=()).constrain(ellipse, 1, name="<b>ellipse"), seed=1)
    assert list(report.to_dataframe()["quantity"]) == ["<b>ellipse"]
    assert "many_to_one" in str(report)
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;ellipse" in report._repr_html_()
