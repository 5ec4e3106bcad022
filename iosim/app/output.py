"""Results go to standard output. Notes, errors and progress go to standard error."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from iosim.errors import ARGUMENT, Note
from iosim.render import terminal

if TYPE_CHECKING:
    from iosim.render.parts import Chart

_LOG_EVERY_S = 5.0

flags: set[str] = set()  # those of the command that is running


def flag_name(argument: str) -> str:
    """As in --kv-heads for `kv_heads`, and --pass for `pass_`."""
    return "--" + argument.rstrip("_").replace("_", "-")


def with_flags(text: str) -> str:
    """Spells the arguments that a message names as flags. No line gets longer."""

    def flag(argument: re.Match[str]) -> str:
        name, value = argument["name"], argument["value"]
        if argument["key"] and value and "--set" in flags:
            return f"--set {argument['key']}=" + (f"'{value}'" if '"' in value else value)
        spelled = flag_name(f"no_{name}" if value == "False" else name)
        if spelled not in flags:
            return argument[0]
        return spelled if value in (None, "True", "False") else spelled + " " + value.strip("'")

    return ARGUMENT.sub(flag, text)


def show(*blocks: str | None) -> None:
    """Prints the blocks that are not empty, with a blank line between them."""
    print(with_flags("\n\n".join(block for block in blocks if block)))


def show_json(result: Any, remarks: Iterable[str] = ()) -> None:
    notes(remarks)
    print(json.dumps(_notes_with_flags(terminal.plain(result)), indent=2))


def _notes_with_flags(value: Any) -> Any:
    """Other text in a result may be the user's, and stays as it is."""
    if isinstance(value, dict):
        return {key: _notes_with_flags(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_notes_with_flags, value))
    return with_flags(value) if isinstance(value, Note) else value


def show_csv(rows: Iterable[Iterable[object]]) -> None:
    from iosim.formats.csvfile import csv_text

    text = csv_text(rows).removesuffix("\n")
    print("\n".join(map(terminal.safe, text.split("\n"))) if sys.stdout.isatty() else text)


def draw(charts: Sequence["Chart"], out: Path, force: bool) -> None:
    from iosim.render.static import save

    save(charts, out, force)
    note(f"Wrote {out}.")


def note(message: str) -> None:
    """Work goes on if nobody reads its notes any more."""
    try:
        _write_line(terminal.paragraph(with_flags(message)))
    except OSError:
        drop(sys.stderr)


def error(message: str) -> None:
    _write_line("error: " + terminal.safe(with_flags(message)))


def _write_line(text: str) -> None:
    """In one write, where `print` makes two, so that another thread's line cannot land in it."""
    print(text + "\n", end="", file=sys.stderr)


def drop(stream: TextIO) -> None:
    """Otherwise Python tries again at exit to write what it could not, and complains."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def notes(messages: Iterable[str]) -> None:
    for message in messages:
        note(message)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with (done, total). It draws a bar on a terminal, and writes a
    plain line every few seconds to a log."""
    if not sys.stderr.isatty():
        yield logger(label)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(terminal.safe(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def working(label: str) -> Iterator[None]:
    """For work that is nearly always quick, and has no steps to count: a line every few seconds."""
    start, has_ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not has_ended.wait(_LOG_EVERY_S):
            note(f"{label}: {time.monotonic() - start:.0f} s so far")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def logger(label: str) -> Callable[[int, int], None]:
    """Progress as a plain line every few seconds, which can stand within other work's."""
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_EVERY_S:
            last = time.monotonic()
            note(f"{label}: {done:,} of {total:,}")

    return report
