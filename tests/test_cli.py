"""The command line, and the commands that the manual shows."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cmdstanpy
import numpy as np
import pytest
import xarray
from scipy import integrate

import coarea
from coarea import cli
from coarea.cli import cmdstan
from coarea.cli.files import Output
from coarea.errors import CoareaError
from coarea.frontends.stan.equations import constrain
from coarea.frontends.stan.translation import Translation
from tests.support import assert_mean

ROOT = Path(__file__).parents[1]
SHOWN = re.findall(r"^coarea (.*)", (ROOT / "docs" / "cli.md").read_text("utf-8"), re.MULTILINE)
ELLIPSE = "examples/stan/ellipse.stan --data examples/stan/ellipse.json"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples" / "stan", tmp_path / "examples" / "stan")
    monkeypatch.chdir(tmp_path)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(command))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_sample_writes_the_same_draws_to_netcdf_and_csv(run):
    to_netcdf, to_csv = (command for command in SHOWN if command.startswith("sample"))
    status, printed, warned = run(to_netcdf)
    assert (status, warned) == (0, "")
    assert re.search(r"^level +1 ", printed, re.MULTILINE)
    posterior = xarray.open_datatree("fit.nc", engine="h5netcdf").posterior

    def moment(power):
        def density(t):
            x, y = 3 * np.cos(t), np.sin(t)
            return x**power * np.exp(-(x**2 + y**2) / 50 - (x - 1.5) ** 2 / 8)

        return integrate.quad(density, 0, np.pi)[0]

    assert_mean(posterior["x"], moment(1) / moment(0))
    assert abs(posterior["level"] - 1).max() < 1e-7

    assert run(to_csv)[0] == 0
    fit = getattr(cmdstanpy, "from_output_files", cmdstanpy.from_csv)(".")
    assert fit.chains == 4
    for name in ("x", "repeated"):
        assert np.array_equal(fit.stan_variable(name), posterior[name].values.ravel())

    before = Path("fit.nc").read_bytes()
    assert run(to_netcdf) == (
        2,
        "",
        "Error: fit.nc exists. Choose another name, or pass --force.\n",
    )
    assert "more chains" in run(f"{to_csv} --chains 2 --force")[2]
    assert Path("fit.nc").read_bytes() == before
    assert run(f"{to_netcdf} --force --seed 2")[0] == 0
    assert Path("fit.nc").read_bytes() != before


def test_csv_keeps_matrices_and_odd_names(tmp_path):
    values = np.random.default_rng(1).normal(size=(1, 5, 2, 3))
    stats = {name: (("chain", "draw"), np.ones((1, 5))) for name in cmdstan._STATS.values()}
    posterior = xarray.Dataset({"m": (("chain", "draw", "i", "j"), values)})
    groups = {"/": xarray.Dataset(attrs={"seed": 1}), "sample_stats": xarray.Dataset(stats)}
    trace = xarray.DataTree.from_dict(groups | {"posterior": posterior})
    cmdstan.write(trace, cmdstan.paths(tmp_path / "fit.csv", 1), "=a,b\nc", 10)
    fit = getattr(cmdstanpy, "from_output_files", cmdstanpy.from_csv)(tmp_path / "fit.csv")
    assert np.array_equal(fit.stan_variable("m"), values[0])
    assert "# model = _a_b_c_model\n" in (tmp_path / "fit.csv").read_text()


@pytest.mark.slow
def test_check_exits_with_one_on_a_fault(run):
    (command,) = (command for command in SHOWN if command.startswith("check"))
    status, printed, _ = run(f"{command} --json")
    fault = next(x for x in json.loads(printed)["findings"] if x["quantity"] == "angle")
    assert (status, fault["kind"], fault["source"]) == (1, "wrong_jacobian", "polar.stan:12")
    status, printed, _ = run(f"check {ELLIPSE}")
    assert status == 0
    assert printed.startswith("No findings")


@pytest.mark.slow
def test_compare_prints_its_table_and_saves_its_figure(run):
    (command,) = (command for command in SHOWN if command.startswith("compare"))
    status, printed, _ = run(f"{command} --draws 2000 --scale 0.1")
    assert status == 0
    assert "surface" in printed
    assert Path("ellipse-compare.png").read_bytes().startswith(b"\x89PNG")


def test_both_sides_and_the_scale_are_stan_expressions():
    folder = ROOT / "examples" / "stan"
    translation = Translation(folder / "ellipse.stan", folder / "ellipse.json")
    values = {"x": np.array(2.0), "y": np.array(5.0), "level": np.array(7.0)}
    for equation, scale, gaps, scales in (
        ("1 %/% 2 + width = level", None, [4], [0]),
        ("[x, y] * 2 = [measured, y >= x]", "0.1 * width", [2.5, 9], [0.3, 0.3]),
        ("{x, y} = 1", "exp(x - 2)", [1, 4], [1, 1]),
        ("(x + y) = (x)", "0", [5], [0]),
    ):
        model = constrain(translation.blocks, translation.model, equation, scale, "conditional")
        assert np.allclose(model.constraints[0].residual(values), gaps)
        assert np.allclose(model.constraints[0].scale_at(values), scales)


ERRORS = {
    "sample absent.stan": "Cannot read the Stan program 'absent.stan'",
    "check examples/stan/ellipse.stan": "ellipse.stan:3: the data have no variable 'width'",
    f"sample {ELLIPSE} --constrain 'level == 1'": 'with "=", "<=" or ">=" between',
    f"sample {ELLIPSE} --constrain 'leve = 1'": 'Identifier "leve" not in scope',
    f"sample {ELLIPSE} --constrain '[x, y] = [1, 2, 3]'": "sides have the sizes [2] and [3]",
    f"sample {ELLIPSE} --constrain 'width = 1'": "depends on no parameter",
    f"sample {ELLIPSE} --constrain 'x = 1' --scale=-1": "is negative",
    f"sample {ELLIPSE} --constrain 'x = 1' --scale 1 --scale 2": "2 --scale options for 1",
    f"sample {ELLIPSE} --constrain 'x = 1/2'": "rounds a quotient of integers",
    f"sample {ELLIPSE} --measure surface": "add one with --constrain",
    f"sample {ELLIPSE} --output fit.txt": "must end in .nc or .csv",
    f"sample {ELLIPSE} --output absent/fit.nc": "Cannot write absent/fit.nc",
    f"compare {ELLIPSE}": "nothing to compare",
}


@pytest.mark.parametrize("command", ERRORS)
def test_an_error_is_one_message(command, run):
    status, printed, message = run(command)
    assert (status, printed) == (2, "")
    assert message.startswith("Error: ")
    assert ERRORS[command] in message
    assert [path.name for path in Path().iterdir()] == ["examples"]


def test_an_interrupted_run_does_not_replace_a_whole_one(run, monkeypatch):
    def interrupted(*arguments, **options):
        trace = sample(*arguments, **options)
        trace.attrs["incomplete"] = 1
        return trace

    sample, command = coarea.sample, next(x for x in SHOWN if x.endswith("fit.nc"))
    monkeypatch.setattr(coarea, "sample", interrupted)
    Path("fit.nc").write_text("whole")
    assert run(f"{command} --force --checkpoint progress")[0] == 130
    assert Path("fit.nc").read_text() == "whole"
    assert Path("fit-incomplete.nc").exists()
    assert Path("progress/state.npz").exists()


def test_output_is_whole_or_absent(tmp_path):
    path = tmp_path / "fit.nc"
    path.write_text("old")

    def write(output, then):
        with output.staged() as (staged,):
            staged.write_text("new")
            then()

    with pytest.raises(ZeroDivisionError):
        write(Output([path], force=True), lambda: 1 / 0)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
    path.unlink()
    with pytest.raises(CoareaError, match="appeared during the run"):
        write(Output([path], force=False), lambda: path.write_text("theirs"))
    assert sorted(x.read_text() for x in tmp_path.rglob("*.nc")) == ["new", "theirs"]


def test_the_module_runs_as_a_command():
    done = subprocess.run(
        [sys.executable, "-m", "coarea", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(command in done.stdout for command in ("sample", "check", "compare"))


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        ("x <= 2", "x (at most 2)"),
        ("1 < x", "x (at least 1)"),
        ("-1 <= x + y <= 3", "x + y (at least -1); x + y (at most 3)"),
        ("x >= (y < 1 ? y : 1)", "x - ((y < 1 ? y : 1)) (at least 0)"),
    ],
)
def test_an_inequality_is_a_bound(text, stated):
    stan = Translation(*(ROOT / x for x in ELLIPSE.split()[::2]))
    assert constrain(stan.blocks, stan.model, text, None, "conditional").summary == stated


def test_an_inequality_has_no_scale(run):
    status, _, message = run(f"sample {ELLIPSE} --constrain 'x >= 0' --scale 0.1")
    assert status == 2
    assert "cannot be soft" in message
