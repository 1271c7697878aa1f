"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import coarea
from coarea.cli import FAULT
from coarea.cli.files import Output
from coarea.errors import ModelError
from coarea.frontends.stan import require_extra

if TYPE_CHECKING:
    from coarea.public import Model

app = typer.Typer(
    help="Sample, check and compare Stan programs under constraints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_FIGURES = (".png", ".pdf", ".svg")


class Measure(StrEnum):
    conditional = "conditional"
    surface = "surface"


class Method(StrEnum):
    auto = "auto"
    manifold = "manifold"
    penalty = "penalty"


ProgramFile = Annotated[Path, typer.Argument(metavar="MODEL.stan", help="The Stan program.")]
DataFile = Annotated[Path | None, typer.Option(help="Its data, in CmdStan's JSON format.")]
Equations = Annotated[
    list[str] | None,
    typer.Option(
        help='Stan expressions on each side of "=", "<=" or ">=", as in "z = 1" or "0 <= z <= 1". '
        "It may be repeated."
    ),
]
Scales = Annotated[
    list[str] | None,
    typer.Option(
        help="Makes constraints soft: a number or a Stan expression; 0 is rigid. "
        "Give one for all constraints, or one for each."
    ),
]
Measures = Annotated[
    list[Measure] | None,
    typer.Option(help="Conditional by default. Give one for all constraints, or one for each."),
]
Seed = Annotated[int | None, typer.Option(min=0, help="The same seed gives the same result.")]
Force = Annotated[bool, typer.Option("--force", "--overwrite", help="Replace existing output.")]


@app.command()
def sample(
    program: ProgramFile,
    data: DataFile = None,
    constrain: Equations = None,
    scale: Scales = None,
    measure: Measures = None,
    output: Annotated[
        Path | None, typer.Option(help="FIT.nc for netCDF, or FIT.csv for CmdStan's files.")
    ] = None,
    draws: Annotated[int, typer.Option(min=1, help="For each chain.")] = 1000,
    warmup: Annotated[int, typer.Option(min=0, help="Tuning iterations of each chain.")] = 1000,
    chains: Annotated[int, typer.Option(min=1)] = 4,
    seed: Seed = None,
    method: Annotated[Method, typer.Option(help="For soft constraints.")] = Method.auto,
    target_accept: Annotated[float | None, typer.Option(help="Stan's adapt_delta.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A folder for progress. The same command resumes from it.")
    ] = None,
    max_treedepth: Annotated[int, typer.Option(min=1, help="As in Stan.")] = 10,
    search: Annotated[bool, typer.Option(help="Look for further components and modes.")] = True,
    allow_improper: Annotated[
        bool, typer.Option("--allow-improper", help="Sample a model that seems improper.")
    ] = False,
    force: Force = False,
) -> None:
    """Draw from the posterior, print a summary, and save the draws."""
    from coarea.cli import cmdstan
    from coarea.cli.summary import summary

    is_csv = bool(output and _suffix(output, (".nc", ".csv")) == ".csv")
    if output and is_csv:
        cmdstan.refuse_other_chains(output, chains)
    elif output:
        require_extra("h5netcdf", "h5py")
    files = output and Output(cmdstan.paths(output, chains) if is_csv else [output], force)
    model = _load(program, data, constrain, scale, measure)
    options: Any = {"method": method.value, "target_accept": target_accept, "seed": seed}
    options |= {"max_treedepth": max_treedepth, "search": search, "allow_improper": allow_improper}
    trace = coarea.sample(
        model, draws=draws, warmup=warmup, chains=chains, checkpoint=checkpoint, **options
    )
    if output and trace.attrs.get(
        "incomplete"
    ):  # It must not pass for a whole fit, or replace one.
        output = output.with_stem(f"{output.stem}-incomplete")
        files = Output(cmdstan.paths(output, chains) if is_csv else [output], force)
    if files:
        with files.staged() as paths:
            if is_csv:
                cmdstan.write(trace, paths, program.stem, warmup, max_treedepth)
            else:
                trace.to_netcdf(paths[0], engine="h5netcdf")
    print(summary(trace))
    if files:
        print(f"\nSaved {', '.join(str(x) for x in files.paths if x.suffix != '.json')}.")
    if trace.attrs.get("incomplete"):
        raise typer.Exit(130)


@app.command()
def check(
    program: ProgramFile,
    data: DataFile = None,
    constrain: Equations = None,
    scale: Scales = None,
    measure: Measures = None,
    seed: Seed = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Audit the density statements and the constraints. The exit status is 1 on a fault."""
    audit = coarea.check(_load(program, data, constrain, scale, measure), seed=seed)
    findings = [asdict(x) | {"fault": x.is_fault} for x in audit.findings]
    print(
        json.dumps({"faults": len(audit.faults), "findings": findings}, indent=2)
        if as_json
        else audit
    )
    if audit.faults:
        raise typer.Exit(FAULT)


@app.command()
def compare(
    program: ProgramFile,
    data: DataFile = None,
    constrain: Equations = None,
    scale: Annotated[
        list[float] | None, typer.Option(help="A soft scale to try. It may be repeated.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "--figure", help="A .png, .pdf or .svg file. MODEL-compare.png by default."
        ),
    ] = None,
    draws: Annotated[int | None, typer.Option(min=1, help="For each chain of each run.")] = None,
    seed: Seed = None,
    force: Force = False,
) -> None:
    """Sample soft and rigid, under both measures. Print the table, and save the figure.

    Without --constrain, it varies the program's normal statements on derived quantities.
    """
    require_extra("matplotlib")
    from matplotlib.figure import Figure

    from coarea.target.normals import normal_terms, restated

    output = output or Path(f"{program.stem}-compare.png")
    _suffix(output, _FIGURES)
    files, model = Output([output], force), _load(program, data, constrain, None, None)
    if not constrain:
        stated = model.program.statements
        model = restated(model, [term for term in normal_terms(model) if term.name in stated])
    if not model.constraints:
        raise ModelError(
            'There is nothing to compare. Add a constraint, as in --constrain "z = 1".'
        )
    report = coarea.compare(model, scales=scale or None, seed=seed, draws=draws)
    print(report)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    coarea.plots.convergence(report, ax=left)
    coarea.plots.marginals(report, ax=right)
    with files.staged() as (path,):
        figure.savefig(path, dpi=130)
    print(f"\nSaved {output}.")


def _load(
    program: Path,
    data: Path | None,
    equations: list[str] | None,
    scales: list[str] | None,
    measures: list[Measure] | None,
) -> "Model":
    count = len(equations or ())
    pairs = zip(_each("--scale", scales, count), _each("--measure", measures, count), strict=True)
    from coarea.frontends.stan.equations import constrain
    from coarea.frontends.stan.translation import Translation

    translation = Translation(program, data)
    model = translation.model
    for equation, (scale, measure) in zip(equations or (), pairs, strict=True):
        chosen: Any = str(measure or Measure.conditional)
        before, model = model, constrain(translation.blocks, model, equation, scale, chosen)
        is_own = len(scales or ()) == count and scale != "0"
        if is_own and len(model.constraints) == len(before.constraints):
            raise ModelError(
                f"An inequality cannot be soft: the --scale of {equation!r} must be 0."
            )
    return model


def _each(option: str, given: list[Any] | None, count: int) -> list[Any]:
    if given and not count:
        raise ModelError(f"{option} applies to constraints: add one with --constrain.")
    if given and len(given) not in (1, count):
        raise ModelError(
            f"There are {len(given)} {option} options for {count} --constrain. Give one for all "
            "constraints, or one for each."
        )
    return list(given or [None]) * (1 if given and len(given) == count else count)


def _suffix(output: Path, allowed: tuple[str, ...]) -> str:
    if output.suffix.lower() not in allowed:
        raise ModelError(f"The name of the output, {output}, must end in {' or '.join(allowed)}.")
    return output.suffix.lower()
