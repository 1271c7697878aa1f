"""Write draws as CmdStan does: for each chain, a CSV file and a JSON file of its settings."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.cli.summary import elements
from coarea.errors import CoareaError

if TYPE_CHECKING:
    from xarray import DataTree

_STATS = {
    "lp__": "lp",
    "accept_stat__": "acceptance_rate",
    "stepsize__": "step_size",
    "treedepth__": "tree_depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "energy__": "energy",
}
# The version of the format, which readers look at.
_VERSION = {"stan_version_major": 2, "stan_version_minor": 37, "stan_version_patch": 0}


def paths(output: Path, chains: int) -> list[Path]:
    """Each chain's draws, then each chain's settings."""
    stems = [f"{output.stem}_{i + 1}" for i in range(chains)] if chains > 1 else [output.stem]
    return [output.with_name(x + end) for end in (output.suffix, "_config.json") for x in stems]


def refuse_other_chains(output: Path, chains: int) -> None:
    """A reader would take the later chains of an earlier run for a part of this one."""
    stale = output.with_name(f"{output.stem}_{chains + 1}{output.suffix}")
    if chains > 1 and stale.exists():
        raise CoareaError(
            f"{stale} is from a run with more chains, and would be read with this one. "
            "Remove that run's files, or choose another name."
        )


def write(
    trace: "DataTree", files: list[Path], program: str, warmup: int, max_treedepth: int = 10
) -> None:

    stats = trace["sample_stats"]
    columns: dict[str, Any] = {column: stats[name].values for column, name in _STATS.items()}
    for name, variable in trace["posterior"].data_vars.items():
        for index, draws in elements(variable.values):
            columns[".".join(map(str, [name, *index]))] = draws
    chains, length = stats["lp"].shape
    sampler: dict[str, Any] = {
        "num_samples": length,
        "num_warmup": warmup,
        "save_warmup": False,
        "thin": 1,
    }
    sampler |= {"algorithm": "hmc", "engine": "nuts", "max_depth": max_treedepth, "num_chains": 1}
    model = re.sub(r"\W", "_", program, flags=re.ASCII) + "_model"
    for chain, (table, settings) in enumerate(zip(files[:chains], files[chains:], strict=True)):
        run: dict[str, Any] = {"id": chain + 1, "seed": trace.attrs["seed"]}
        header = {**_VERSION, "model": model, "method": "sample", **sampler, **run}
        header |= {"metric": "unit_e", "sig_figs": 17, "save_warmup": 0}
        with table.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(f"# {key} = {value}\n" for key, value in header.items())
            file.write(",".join(columns) + "\n# Adaptation terminated\n")
            file.write(f"# Step size = {columns['stepsize__'][chain, -1]}\n")
            file.write("# No free parameters for unit metric\n")
            rows = np.column_stack([x[chain] for x in columns.values()])
            np.savetxt(file, rows, fmt="%.17g", delimiter=",")
            file.write(_timing())
        version = {f"stan_{x.rpartition('_')[2]}_version": str(n) for x, n in _VERSION.items()}
        content = {**version, "model_name": model, **run}
        content["method"] = {"value": "sample", "sample": sampler}
        content["output"] = {"file": table.name, "sig_figs": 17}
        settings.write_text(json.dumps(content, indent=2), encoding="ascii")


def _timing() -> str:
    """Readers require these lines, but coarea does not time the phases of each chain."""
    return (
        "# \n#  Elapsed Time: nan seconds (Warm-up)\n#                nan seconds (Sampling)\n"
        "#                nan seconds (Total)\n# \n"
    )
