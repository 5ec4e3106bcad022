"""A user's Triton kernels: catching their launches, following their addresses, and their cost."""

from importlib.util import find_spec

from iosim.errors import MissingError

SECONDS = 12.0  # for which other configurations and changes are compiled, unless the user says


def check_extra() -> None:
    """Before any other module of this folder is imported."""
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise MissingError(
            f"Reading a Triton kernel needs {' and '.join(missing)}. "
            f"Run `pip install {' '.join(missing)}`."
        )
