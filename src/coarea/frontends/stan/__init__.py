"""Models written in Stan."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from coarea.errors import CoareaError

if TYPE_CHECKING:
    from coarea.public import Model


def from_stan(
    path: str | os.PathLike[str], data: Mapping[str, Any] | str | os.PathLike[str] | None = None
) -> "Model":
    """Build a model from a Stan program, and confirm its results against Stan's.

    Transformed parameters are the derived quantities, and density statements on data the
    likelihood. Generated quantities join the posterior of a trace.

    Parameters
    ----------
    path
        The .stan file. `#include` looks beside it.
    data
        A dict, or a JSON file in CmdStan's format.
    """
    require_extra("lark", "stanio", "stanli")
    from coarea.frontends.stan.translation import Translation

    return Translation(path, data).model


def require_extra(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise CoareaError(
                f'Stan programs need the package {package}: pip install "coarea[stan]"'
            )
