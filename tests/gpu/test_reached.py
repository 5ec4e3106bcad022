"""A kernel's hash follows what it uses: on small sources, and against NVRTC on the real ones."""

import random
import re
import shutil

import pytest

from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.errors import CheckError
from iosim.gpu import compiler, launch, sources
from iosim.gpu.reached import reached
from iosim.hardware.datasheet import load_gpu
from iosim.prediction.planner import plan

HEADER = """
#pragma once
#define SIZE_4 "four"
#define SIZE(N) SIZE_##N
#define IDLE 10
constexpr int FIRST = 11, SECOND = 12;
constexpr int SPARE = 13;
__device__ int counter = 14;
DEVICE int inner() { return SECOND - -15; }  // a comment
template <int N> DEVICE Box<N> outer(int x = {}) { return inner() + 16; }
DEVICE int unused() { return 17; }
struct Used {
  int field = 18;
  DEVICE Used() { field = 19; }
  DEVICE int operator+(int) { return 20; }
  DEVICE operator bool() { return 21; }
  DEVICE int called() { return 22; }
  DEVICE int uncalled() { return 23; }
};
struct Unused { DEVICE int called() { return 24; } };
#if ON && !OFF
DEVICE int side() { return 25; }
#elif __CUDA_ARCH__ >= 900
DEVICE int side() { return 26; }
#else
DEVICE int side() { return 27; }
#endif
#if __CUDA_ARCH__ >= 900
DEVICE int either() { return 28; }
#else
DEVICE int either() { return 29; }
#endif
"""
MAIN = """
#include "a.cuh"
KERNEL k() { Used().called(outer<1>(), side(), either(), SIZE(4), "a //b"); }
"""


def code(old="", new="", **macros):
    files = {"k.cu": MAIN.replace(old, new), "a.cuh": HEADER.replace(old, new)}
    return reached("k.cu", files, {"ON": 1, "OFF": 0} | macros)[0]


@pytest.mark.parametrize(
    ("macros", "sides"), [({}, {25}), ({"OFF": 1}, {26, 27}), ({"ON": 0}, {26, 27})]
)
def test_only_what_is_reached_counts(macros, sides):
    counted = {n for n in range(10, 30) if code(str(n), "99", **macros) != code(**macros)}
    assert counted == {11, 12, 14, 15, 16, 18, 19, 20, 21, 22, 28, 29} | sides


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("a comment", "another", False),
        ("return inner() + 16;", "\n  return /* so */ inner()+16;\n", False),
        ("#define IDLE", "#define ADDED 1\n#define IDLE", False),
        ("struct Used {", "#if OFF\nint added;\n#endif\nstruct Used {", False),
        ("four", "five", True),
        ("- -15", "--15", True),
        ("a //b", "a //c", True),
        ("a //b", "a  //b", True),
        (">= 900", ">= 800", True),
    ],
)
def test_edits(old, new, changes):
    assert old in MAIN + HEADER
    assert (code(old, new) != code()) == changes


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a file of a copy of kernels/."""

    def forget():
        for cached in (sources.files, sources._in_directives, sources._reached):
            cached.cache_clear()

    def write(name, text):
        (sources.KERNELS / name).write_text(text)
        forget()

    monkeypatch.setattr(sources, "KERNELS", shutil.copytree(sources.KERNELS, tmp_path / "kernels"))
    yield write
    forget()


def test_a_hash_follows_its_own_kernel_and_the_macros_that_it_names(edit, monkeypatch):
    def hashes():
        wanted = (("flash2", (128, 64)), ("flash2", (64, 64)), ("flash3", (128, 128)))
        problem, gpu = Problem(4096, 128, heads=16), load_gpu("h100")
        return [sources.kernel_hash(plan(problem, gpu, name, Tiles(*t))) for name, t in wanted]

    def changed():
        return [now != then for now, then in zip(hashes(), first, strict=True)]

    first, defines = hashes(), sources.defines
    assert len(set(first)) == 3
    monkeypatch.setattr(sources, "defines", lambda *given: defines(*given) | {"ADDED": 1})
    assert changed() == [False, False, False]
    text = sources.files("ptx.cuh")["ptx.cuh"]  # which both include
    edit("ptx.cuh", text.replace("mma.sync.aligned", "mma.sync.other"))
    assert changed() == [True, True, False]
    monkeypatch.setattr(sources, "defines", lambda *given: defines(*given) | {"ALIBI": 1})
    assert changed() == [True, True, True]


def used_ptx(kernel, macros):
    """NVRTC also writes out each constant that nothing reads."""
    ptx = compiler.compile_kernel(kernel, macros, "sm_90a").ptx.decode()
    constants = re.finditer(r"^\.global .* (\w+) = \S+;\n", ptx, re.MULTILINE)
    for line, name in [found.group(0, 1) for found in constants]:
        if len(re.findall(rf"\b{name}\b", ptx)) == 1:
            ptx = ptx.replace(line, "")
    return ptx


def mutate(rng, text):
    """Changes one number or operator outside the comments."""
    swaps = {" + ": " - ", " - ": " + ", " < ": " <= ", " == ": " != ", " && ": " || "}
    places = re.finditer(rf"//.*|\b(\d+)\b|({'|'.join(map(re.escape, swaps))})", text)
    place = rng.choice([place for place in places if place.lastindex])
    new = swaps.get(place[0]) or str(2 * int(place[0]) or 1)
    return text[: place.start()] + new + text[place.end() :]


@pytest.mark.parametrize(
    ("algorithm", "problem"),
    [
        ("naive", Problem(256, 64)),
        ("flash2", Problem(256, 64, causal=True)),
        ("flash3", Problem(256, 64, dtype="bf16")),
        ("flash3", Problem(256, 64, pass_="backward")),
        ("decode", Problem(1, 64, n_kv=512, page_size=16, kv_dtype="fp8")),
    ],
)
def test_edits_that_leave_the_hash_leave_nvrtcs_output(edit, algorithm, problem):
    """Hundreds of edits are tried. All that the hash passes over are compiled together."""
    cupy = pytest.importorskip("cupy", reason="compiling needs the nvrtc extra")
    try:
        cupy.cuda.nvrtc.getVersion()
    except RuntimeError:
        pytest.skip("compiling needs the nvrtc extra")
    builds = launch.builds(plan(problem, load_gpu("h100"), algorithm))
    kernel, macros = max(builds, key=lambda build: len(sources.files(f"{build[0]}.cu")))
    rng, texts = random.Random(0), dict(sources.files(f"{kernel}.cu"))
    first, ptx = sources.build_hash(kernel, macros), used_ptx(kernel, macros)

    passed_over, noticed = [], []
    for name in rng.choices(sorted(texts), [len(texts[name]) for name in sorted(texts)], k=200):
        edit(name, mutant := mutate(rng, texts[name]))
        if sources.build_hash(kernel, macros) == first:
            passed_over.append((name, texts[name], mutant))
            texts[name] = mutant
        else:
            noticed.append((name, texts[name], mutant))
            edit(name, texts[name])
    assert len(passed_over) >= 5

    def compiled():
        try:
            return used_ptx(kernel, macros)
        except CheckError:
            return None

    # An edit can make unreached code ill-formed, which times nothing. Those are taken back.
    while (found := compiled()) is None:
        name, before, _ = passed_over.pop()
        edit(name, before)
    assert len(passed_over) >= 5 and found == ptx

    def changes_the_ptx(name, before, mutant):
        edit(name, mutant)
        found = compiled()
        edit(name, before)
        return found not in (ptx, None)

    assert any(changes_the_ptx(*one) for one in noticed)
