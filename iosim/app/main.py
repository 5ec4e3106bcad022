"""The entry point. It imports only the command that was asked for, which keeps start-up short."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from iosim import __version__
from iosim.app import output
from iosim.errors import CheckError, InputError

# As the README groups them. Each is the `command` of the module of that name in this folder.
PANELS = {
    "Compare": {
        "compare": "Naive beside tiled attention: counted, predicted, measured",
        "kernels": "Every kernel that can take a call, side by side",
        "sweep": "Predict or measure every combination of some sizes",
        "approx": "Traffic, time and error of approximate attention",
        "gpus": "List the cards, or show one with the source of each figure",
    },
    "Predict my kernel": {
        "inspect": "Count your own Triton kernel from its source, and say what to change",
        "predict": "Bytes and time of one algorithm, for a shape or a file of shapes",
        "tune": "Rank the tile configurations for a shape",
        "describe": "List the kernels, or write a description of your own to edit",
        "validate": "Score predictions against a measurement file",
        "fit": "Fit a kernel's constants to measurements",
        "bench": "Time kernels on the GPU, and write a measurement file",
        "calibrate": "Measure the card present, and write a GPU file",
    },
    "Judge my trace": {
        "judge": "Find the attention in your profile, and what a change would save",
    },
    "Size my model": {
        "model": "KV cache, memory and speed of a whole model",
        "parallel": "Rank the ways to split one call over several GPUs",
    },
    "Teach the bound": {
        "bound": "The least that any schedule must move, and its validation",
        "simulate": "Run a schedule on NumPy arrays, counting every transfer",
        "plot": "Draw a chart",
        "report": "Write one HTML page on a shape or a model",
        "precision": "Error of each number format as n grows",
        "claims": "Recompute popular statements about attention",
    },
}
COMMANDS = [name for commands in PANELS.values() for name in commands]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command. The exit status is 0 if done, 1 if a check failed, 2 for bad input."""
    _stand_in_for_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments) or ["help"]
    if words[0] == "help":
        words = [*words[1:2], "--help"]
    try:
        status: int | None = _app(words)(words, prog_name="iosim", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        cause = error.format_message().rstrip(".")
        cause += "" if cause.endswith(("?", "?)")) else "."
        command = f"iosim {words[0]}" if words[0] in COMMANDS else "iosim"
        return _fail(f"{cause} See `{command} --help`.", 2)
    except InputError as error:
        return _fail(error, 2)
    except CheckError as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `iosim gpus | head -1`: the reader has what it wanted
        output.drop(sys.stdout)
        return 0
    except SystemExit as stop:
        if not isinstance(stop.__context__, BrokenPipeError):  # which typer turns into an exit
            raise
        return 0
    except OSError as error:  # as when standard output goes to a full disk
        output.drop(sys.stdout)
        if error.errno == errno.EBADF:
            return _fail("Standard output is closed. Redirect it to a file, or to /dev/null.", 2)
        return _fail(f"{error}. Check the path, and the space on its disk.", 2)
    except MemoryError:
        return _fail("This machine ran out of memory. Try smaller sizes.", 2)
    return status or 0


def _app(words: list[str]) -> typer.Typer:
    """A command that is not named needs only its line in the help. On Tab, the shell passes the
    words in the environment."""
    typed = " ".join(os.getenv(name, "") for name in ("COMP_WORDS", "_TYPER_COMPLETE_ARGS"))
    named = {*words[:2], *typed.split()}
    app = typer.Typer(
        callback=_iosim,
        context_settings={"help_option_names": ["--help", "-h"]},
        rich_markup_mode="rich",
        pretty_exceptions_enable=False,
    )
    for panel, commands in PANELS.items():
        for name, summary in commands.items():
            add = app.command(name, short_help=summary, rich_help_panel=panel)
            add(import_module(f"iosim.app.{name}").command if name in named else lambda: None)
    return app


def _version(context: typer.Context, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:  # as it is on Tab
        output.show(f"iosim {__version__}")
        raise typer.Exit


def _iosim(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", metavar="", help="Show the version.", callback=_version)
    ] = False,
) -> None:
    """Counts, predicts and measures the memory traffic of attention kernels on GPUs.
    `iosim COMMAND --help` lists a command's options.

    Example:
      iosim compare --n 4096 --d 128
    """
    group: Any = context.command
    command = group.get_command(context, context.invoked_subcommand)
    output.flags = {flag for option in command.params for flag in option.opts}


def _stand_in_for_closed_streams() -> None:
    """After `>&-`, Python has None there. Then notes are dropped, but a result fails to print."""
    for name, access in (("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), "w"))


def _fail(error: object, status: int) -> int:
    output.error(str(error))
    return status
