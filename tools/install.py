"""Install the committed state as a stranger would, and try each extra alone in a fresh environment.

python -m tools.install PYTHON [PYTHON ...]

The first Python also gets every dependency at its stated lower bound.
"""

import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
# Older pips want a host.
GIT_URL = f"git+file://localhost{ROOT.as_posix()}"
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
EXAMPLE += "assert abs((trace.posterior['x'] ** 2).mean() - 0.366) < 0.03\n"
# Each runs after the README's example.
TRIALS = {
    "plots": "coarea.plots.level_set(trace, ['x', 'y']).figure.savefig('draws.png')",
    "netcdf": "trace.to_netcdf('draws.nc', engine='h5netcdf')",
    "stan": f"""
import subprocess, sys
command = sys.executable.rpartition('python')[0] + 'coarea'
stan = {str(ROOT / "examples/stan/ellipse")!r}
given = [stan + '.stan', '--data', stan + '.json', '--constrain', 'level = 1']
for arguments in ['sample', '--output', 'fit.nc'], ['check'], ['compare']:
    subprocess.run([command, *arguments, *given], check=True)
""",
    "pymc": """
import pymc as pm
with pm.Model() as pair:
    pm.Deterministic('total', pm.Normal('x') + pm.Normal('y', sigma=2))
draws = coarea.sample(coarea.from_pymc(pair).constrain('total', 5.0), seed=1)
assert abs(draws.posterior['x'].mean() - 1) < 0.1
""",
    "dask": """
from distributed import Client
with Client(host='127.0.0.1', dashboard_address=None, n_workers=1) as client:
    remote = coarea.sample(model, draws=4000, seed=1, executor=client.get_executor())
assert remote.posterior['x'].equals(trace.posterior['x'])
""",
}
MISSING = """
uses = {
    'plots': lambda: coarea.plots,
    'pymc': lambda: coarea.from_pymc(None),
    'stan': lambda: coarea.from_stan('model.stan'),
}
for extra, use in uses.items():
    try:
        use()
    except (ImportError, coarea.CoareaError) as error:
        assert f'pip install "coarea[{extra}]"' in str(error)
    else:
        raise AssertionError(extra)
"""


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = [line for extra in TRIALS for line in project["optional-dependencies"][extra]]
    bounds = (re.match(r"(\S+)>=([\d.]+)", line) for line in project["dependencies"] + lines)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound]


def works(label, python, requirements, code):
    with TemporaryDirectory() as folder:
        inside = f"{folder}/env/bin/python"
        for command in (
            [python, "-m", "venv", "env"],
            [inside, "-m", "pip", "install", "--quiet", *requirements],
            [inside, "-c", EXAMPLE + code],
        ):
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                print(f"{python}, {label}: FAILED\n{result.stderr[-2000:]}", flush=True)
                return False
    print(f"{python}, {label}: works", flush=True)
    return True


def trials(pythons, wheel):
    for python in pythons:
        yield "no extra, from git", python, [GIT_URL], MISSING
        for extra, code in TRIALS.items():
            yield f"{extra}, from the wheel", python, [f"{wheel}[{extra}]"], code
        everything = f"coarea[{','.join(TRIALS)}] @ {GIT_URL}"
        yield "all extras, from git", python, [everything], "\n".join(TRIALS.values())
    yield "lower bounds", pythons[0], [wheel, *lower_bounds()], "\n".join(TRIALS.values())


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        build = "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, GIT_URL
        subprocess.run([sys.executable, *build], check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        results = pool.map(lambda trial: works(*trial), trials(sys.argv[1:], wheel))
        sys.exit(not all(list(results)))
