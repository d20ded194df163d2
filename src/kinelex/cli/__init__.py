"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence

from cyclopts import App, Parameter

from kinelex import __version__
from kinelex.base.errors import KinelexError, printable
from kinelex.cli import measure, policies, training

app = App(
    name="kinelex",
    help="From a robot policy's output to motor commands.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
COMMANDS: list[Callable[..., None]] = [measure.demo, measure.inspect, measure.compare, measure.fit, measure.encode]
COMMANDS += [training.train, training.eval, policies.profile, policies.run, policies.serve, policies.export]
for order, command in enumerate(COMMANDS):
    app.command(command, sort_key=order)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake exits with its message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(printable(f"warning: {message}"), file=sys.stderr)
        try:
            app(arguments)
        except (KinelexError, OSError) as error:
            sys.exit(printable(f"error: {error}"))
