"""The command line: one lazily imported module per command. No other package prints."""

import io
import signal
import sys
from importlib import import_module
from typing import Any

import click

from zoapmc import __version__
from zoapmc.errors import ZoapmcError

COMMANDS = {
    "solve": "Sample the posterior of a job.",
    "sample": "Sample a target density, or a prior alone.",
    "predict": "Run a result's samples through a simulator, for forecasts.",
    "export": "Write a result's samples for another program.",
    "simulate": "Run the simulator once.",
    "check": "Validate a job, test its simulator and estimate the cost.",
    "batch": "Run many jobs, with one summary table.",
    "prior": "Train a prior, or list the bundled ones.",
    "init": "Write a commented job to start from.",
    "report": "Rebuild the report of a result or of an unfinished run.",
}
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def _raise_interrupt(number: int, frame: object) -> None:
    """Raise KeyboardInterrupt. A repeated SIGHUP is ignored so that it cannot abort saving the checkpoint: a
    closing terminal and its shell each send one.
    """
    if number != signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **keywords: Any) -> Any:
        # Windows encodes redirected output in a code page such as cp1252, which lacks characters such as χ.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        handled_signals = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, _raise_interrupt) for number in handled_signals}
        try:
            return super().invoke(ctx)
        except (ZoapmcError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(getattr(error, "exit_status", 1))
        except KeyboardInterrupt as interrupt:
            click.echo(f"Interrupted. {interrupt}".strip(), err=True)
            sys.exit(130)
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


@click.group(cls=Commands)
@click.version_option(__version__)
def main() -> None:
    """Posterior samples for inverse problems whose simulator can only be run."""
