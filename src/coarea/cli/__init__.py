"""The command line, for Stan programs."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from coarea.errors import CoareaError, SamplingWarning
from coarea.frontends.stan import require_extra

FAULT, ERROR = 1, 2


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        # Reports have symbols that some consoles lack.
        getattr(stream, "reconfigure", dict)(errors="replace")
    try:
        require_extra("typer", "lark", "stanio", "stanli")
        from coarea.cli.commands import app

        with warnings.catch_warnings():
            warnings.simplefilter("always", SamplingWarning)
            warnings.showwarning = _show_warning
            app(arguments, prog_name="coarea")
    except (CoareaError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception as error:
        print(
            f"Error: {type(error).__name__}: {error}\nThis may be a fault in coarea. Please "
            "report it, with the program and the command.",
            file=sys.stderr,
        )
    sys.exit(ERROR)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
