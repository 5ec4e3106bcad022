"""A user's mask function `(b, h, q, kv)`: loading it from a file, and calling it safely."""

from __future__ import annotations

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Hashable, Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from iosim.core.progress import Progress, no_progress
from iosim.errors import FileError, InputError, MissingError
from iosim.formats import files

if TYPE_CHECKING:
    from iosim.core.blocks import Indices, Kept

_EXAMPLE = "as in `return (q >= kv) & (q - kv < 64)`"


class MaskFunction:
    """A function, and what has been found out about it.

    Each Problem that is given a bare function wraps it anew, since it may read a variable that
    has changed since the last one.
    """

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, file: MaskFile | None = None
    ) -> None:
        self.function, self.file = function, file
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.progress = file.progress if file else no_progress
        self.scans: dict[Hashable, Any] = {}  # the last few, which iosim.core.patterns keeps

    def __repr__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the function, without the rest of its file."""
        return vars(self) | {"file": None, "progress": no_progress, "scans": {}}

    def __call__(self, b: Indices, h: Indices, q: Indices, kv: Indices) -> Kept:
        """For lists of indices. The result has four axes, each as long as its list or of 1."""
        import numpy as np

        axes = (b[:, None, None, None], h[None, :, None, None], q[None, None, :, None])
        try:
            with redirect_stdout(sys.stderr), np.errstate(divide="raise"):
                given = self.function(*map(np.array, (*axes, kv[None, None, None])))
                kept = np.asarray(given)
        except (Exception, SystemExit) as error:
            raise self.error(
                f"raised {_described(error)}. It is given NumPy arrays (b, h, q, kv): join its "
                f"conditions with & and |, {_EXAMPLE}"
            ) from error
        if kept.dtype != np.bool_:
            found = "None" if given is None else f"{kept.dtype} values"
            raise self.error(f"returned {found}. Return True or False for each pair, {_EXAMPLE}")
        wanted = (len(b), len(h), len(q), len(kv))
        shape = (1,) * (4 - kept.ndim) + kept.shape
        if len(shape) > 4 or any(size not in (1, w) for size, w in zip(shape, wanted, strict=True)):
            raise self.error(
                f"returned an array of {kept.shape} for indices that span {wanted}. "
                f"Work on each pair alone, {_EXAMPLE}"
            )
        return kept.reshape(shape)

    def error(self, what: str) -> InputError:
        return InputError(f"The mask function {self.name} {what}.", field="mask")


class MaskFile:
    """A Python file that the user named as such. Loading it runs it."""

    def __init__(self, path: files.PathLike, progress: Progress = no_progress) -> None:
        self.path, self.progress = path, progress
        files.read_text(path, 2**24)  # for its refusals
        sys.path.insert(0, folder := str(files.expanded(path).resolve().parent))
        try:
            with redirect_stdout(sys.stderr):
                names = runpy.run_path(str(files.expanded(path)))
        except (Exception, SystemExit) as error:
            message = f"Running {path} raised {_described(error)}. Correct the file."
            raise FileError(message, field="mask") from error
        finally:
            sys.path.remove(folder)
        self._functions: Mapping[str, MaskFunction] = {
            name: MaskFunction(value, name, self)
            for name, value in names.items()
            if callable(value) and not isinstance(value, type) and _takes_indices(value)
        }

    def __getitem__(self, name: str) -> MaskFunction:
        if name not in self._functions:
            raise InputError(
                f"{self.path} has no function {name!r:.40} of (b, h, q, kv). {self._choices()}",
                field="mask",
            )
        return self._functions[name]

    def _choices(self) -> str:
        names = ", ".join(list(self._functions)[:20])
        return f"Choose one of: {names}." if names else "Define one there."

    def unnamed(self) -> InputError:
        return MissingError(f"Name a function, as in `mask={self.path}:NAME`. {self._choices()}")


def read_mask(text: str, progress: Progress = no_progress) -> MaskFunction | MaskFile:
    """From FILE.py:NAME. FILE.py alone holds the functions that a shape file names."""
    path, _, name = (text, "", "") if text.lower().endswith(".py") else text.rpartition(":")
    if not path.lower().endswith(".py"):
        raise InputError(
            f"`mask` is {text!r:.60}. Give FILE.py:NAME, a function of (b, h, q, kv). "
            "A table of 0 and 1 goes to `block_mask`."
        )
    file = MaskFile(path, progress)
    return file[name] if name else file


def as_mask_function(mask: Any) -> MaskFunction:
    if isinstance(mask, MaskFunction):
        return mask
    if isinstance(mask, MaskFile):
        raise mask.unnamed()
    if not callable(mask) or not _takes_indices(mask):
        raise InputError(f"`mask` is {mask!r:.40}. Give a function of (b, h, q, kv).")
    return MaskFunction(mask)


def _takes_indices(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(*"bhqk")
    except (TypeError, ValueError):
        return False
    return True


def _described(error: BaseException) -> str:
    """With the first line of the user's own on the way to it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    lines = [f.lineno for f in frames if "runpy" not in f.filename]
    text = " ".join(str(error).split())[:200].rstrip(".").replace("`", "'")
    return type(error).__name__ + (f" in line {lines[0]}" if lines else "") + f" ({text})"
