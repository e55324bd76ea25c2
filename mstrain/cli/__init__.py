"""The `mstrain` command."""

import io
import sys
import warnings
from collections.abc import Sequence

from mstrain.cli import console
from mstrain.cli.arguments import POSITIONAL, parser

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    # A pipe on Windows has a code page such as cp1252, which lacks most letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser().parse_args(arguments)
    try:
        # The commands import JAX, which --help must not wait for.
        from mstrain.cli import commands

        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: console.note(f"Note: {console.explain(message, ())}")
            result, lines = getattr(commands, options.command)(options)
            console.show(console.json_text(result) if options.json else (f"{line}\n" for line in lines))
    except KeyboardInterrupt:
        console.note("mstrain: interrupted")
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would try to flush again at exit.
        sys.stdout = None
        return 141
    except (ValueError, TypeError, OSError, FloatingPointError, ImportError, MemoryError) as error:
        console.note(f"mstrain: error: {console.explain(error, vars(options).keys() - POSITIONAL)}")
        return 1
    return 0
