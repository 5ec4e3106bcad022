"""Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from iosim.errors import CheckError, InputError
from iosim.formats.files import replacing
from iosim.gpu import sources

_Macros = tuple[tuple[str, int], ...]
_precompiled: set[tuple[str, _Macros, str]] = set()  # which need no thread to be started again


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: str  # with the assembler's report of registers and spills


def architecture(compute_capability: tuple[int, ...]) -> str:
    """Hopper's own instructions need the suffix."""
    major, minor = compute_capability
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def compile_kernel(kernel: str, defines: Mapping[str, int], arch: str) -> Compiled:
    from cupy.cuda import nvrtc

    headers = dict(sources.files(f"{kernel}.cu"))
    text = headers.pop(f"{kernel}.cu")
    options = [f"-arch={arch}", "-std=c++17", "--ptxas-options=-v"]
    options += [f"-D{name}={value}" for name, value in defines.items()]
    names, texts = ([part.encode() for part in parts] for parts in (headers, headers.values()))
    program = nvrtc.createProgram(text, f"{kernel}.cu", texts, names)
    try:
        nvrtc.compileProgram(program, options)
        # CuPy takes the binary's last byte for the end of a string, and drops it.
        binary = nvrtc.getCUBIN(program) + b"\0"
        return Compiled(binary, nvrtc.getPTX(program), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program).strip()
        raise CheckError(f"{kernel}.cu does not compile for {arch}: {log or error}") from None
    finally:
        nvrtc.destroyProgram(program)


def cubin(kernel: str, defines: Mapping[str, int], arch: str) -> bytes:
    return compile_kernel(kernel, defines, arch).cubin


def load(kernel: str, defines: Mapping[str, int], entry: str | None = None) -> Any:
    """A RawKernel for the current card. Its entry point has the file's name unless given."""
    return _load(kernel, tuple(defines.items()), entry or kernel, _current_architecture())


def precompile(builds: Iterable[tuple[str, Mapping[str, int]]]) -> None:
    """Compiles several kernels side by side, so that `load` finds them ready."""
    from cupy.cuda import nvrtc

    nvrtc.getVersion()  # loads it, which two threads must not do at once
    arch = _current_architecture()
    new = {(kernel, tuple(defines.items()), arch) for kernel, defines in builds} - _precompiled
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda build: cubin_file(*build), new))
    _precompiled.update(new)


def _current_architecture() -> str:
    import cupy

    return _architecture_of(cupy.cuda.runtime.getDevice())


@cache
def _architecture_of(device: int) -> str:
    import cupy

    return architecture(divmod(int(cupy.cuda.Device(device).compute_capability), 10))


@cache
def _load(kernel: str, macros: _Macros, entry: str, arch: str) -> Any:
    import cupy

    return cupy.RawModule(path=str(cubin_file(kernel, macros, arch))).get_function(entry)


@cache
def cubin_file(kernel: str, macros: _Macros, arch: str) -> Path:
    """Compiles it, unless the cache has it."""
    from cupy.cuda import nvrtc

    key = repr((sources.files(f"{kernel}.cu"), macros, arch, nvrtc.getVersion()))
    name = f"{kernel}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.cubin"
    path = _cache_folder() / name
    if not path.is_file():
        compiled = cubin(kernel, dict(macros), arch)
        try:
            with replacing(path) as temporary:
                temporary.write_bytes(compiled)
        except InputError:  # the cache is read-only or full, which only costs time
            path = _temporary_folder() / name
            path.write_bytes(compiled)
    return path


@cache
def _cache_folder() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "iosim"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return _temporary_folder()
    return folder


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="iosim-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
