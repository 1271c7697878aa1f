"""Every example in the README, the manual and examples/ runs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats

import coarea
from examples import milk, trimer
from tests.support import posterior
from tools import api
from tools.install import EXAMPLE

matplotlib.use("Agg")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()


def test_the_api_page_is_current_and_whole():
    assert api.PAGE.read_text(encoding="utf-8") == api.page(), "Run python -m tools.api"
    assert set(coarea.__all__) <= set(" ".join(api.SECTIONS.values()).split())


def test_a_rerun_takes_its_programs_from_the_compilation_cache(tmp_path):
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    exports = re.findall(r"^export (\w+)=(.+)", page, re.MULTILINE)
    environment = os.environ | {name: x.replace("~", str(tmp_path)) for name, x in exports}

    def run():
        printed = subprocess.check_output([sys.executable, "-c", EXAMPLE], env=environment)
        return printed, set(tmp_path.rglob("*-cache"))

    printed, programs = run()
    assert programs
    assert run() == (printed, programs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("milk", "meets the four benchmarks"),
        ("fixman", "matters here"),
        ("butane", "The profile is within 0.0"),
        ("dimer", "The solvent costs the stretched state"),
        ("r_squared", "Beta(2, 4): 0.6"),
        ("meters", "The faulty meter is 'hot'"),
    ],
)
def test_an_example_prints_and_saves_its_figure(name, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_trimer_prints_both_exact_values(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trimer.main()
    means, errors = np.array(re.findall(r"= (\S+) ± (\S+)", capsys.readouterr().out), float).T
    assert (abs(means - [1 / 3, 0.3210]) < 4 * errors).all()
    assert 8 * errors.max() < 1 / 3 - 0.3210
    assert (tmp_path / "trimer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_milk_estimates_agree_with_elimination():
    """The constraints are linear in the estimates, so one area of each region can be solved for."""
    solved = milk.WEIGHTS.argmax(axis=1)
    free = np.setdiff1d(np.arange(43), solved)
    direct, error = milk.DATA["direct_est"], milk.DATA["std_error"]

    def estimate(p):
        rest = (milk.BENCHMARKS - milk.WEIGHTS[:, free] @ p["free"]) / milk.WEIGHTS.max(axis=1)
        return jnp.zeros(43).at[free].set(p["free"]).at[solved].set(rest)

    def log_density(p):
        effects = dist.LogNormal(p["m"][milk.REGION], p["s"]).log_prob(p["estimate"]).sum()
        misfit = jnp.append((p["estimate"] - direct) / error, jnp.append(p["m"], p["s"]))
        return effects - 0.5 * misfit @ misfit

    eliminated = coarea.from_log_density(
        log_density,
        {"s": (), "m": 4, "free": 39},
        supports=dict.fromkeys(["s", "free"], dist.constraints.positive),
        derived={"estimate": estimate},
    )
    ours, theirs = (
        posterior(milk.benchmarked_model(), 20_000),
        posterior(eliminated, 20_000, init={"free": direct[free]}),
    )
    for name in ("s", "estimate"):
        first, second = (p[name].reshape(4, 20_000, -1).transpose(2, 0, 1) for p in (ours, theirs))
        errors = np.hypot(array_stats.mcse(first), array_stats.mcse(second))
        assert (abs((first - second).mean(axis=(1, 2))) < 4 * errors).all()
