"""Write docs/api.md from the docstrings, as Markdown that reads well without a site.

python -m tools.api
"""

import inspect
import re
from pathlib import Path

import coarea

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
SECTIONS = {
    "Building a model": "from_numpyro from_pymc from_stan from_log_density Model Model.constrain "
    "Model.bound "
    "Model.set_prior Model.prior Model.with_measure",
    "Inference": "sample prepare Plan optimize reweight free_energy",
    "Audits": "check compare conflict",
    "Terms for other samplers": "log_gram log_jacobian",
    "Plots": "plots.convergence plots.marginals plots.level_set plots.profile plots.prior",
    "Errors": "CoareaError ModelError SearchError InfeasibleError ImproperError SamplingWarning",
}
OPENING = """# API

`help(coarea.sample)` shows the same text. This page is written from the docstrings by
`python -m tools.api`."""


def signature(function):
    """Without `self` and the annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(plain))


def entries(section):
    """Each unindented line, with the indented ones below it as one line."""
    found = re.findall(r"^(\S.*)\n((?: {4}.*\n?)+)", section, re.MULTILINE)
    return [(name, " ".join(text.split())) for name, text in found]


def blocks(name):
    thing = coarea
    for part in name.split("."):
        thing = getattr(thing, part)
    text, *rest = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.getdoc(thing))
    yield f"### {name}"
    if not inspect.isclass(thing):
        yield f"`{name}{signature(thing)}`"
    yield text
    for title, section in zip(rest[::2], rest[1::2], strict=True):
        if title == "Returns":
            yield from (f"**Returns** `{kind}`. {meaning}" for kind, meaning in entries(section))
        else:
            rows = [f"| `{names}` | {meaning} |" for names, meaning in entries(section)]
            yield "\n".join([f"| {title.lower()[:-1]} | meaning |", "|---|---|", *rows])


def page():
    parts = [OPENING]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(block for name in names.split() for block in blocks(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
