"""Compiling and linking a recipe with ninja, which redoes only what has changed."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ninja
import pybind11

from . import skipped
from .architectures import HOPPER_GENCODE
from .errors import BuildError
from .jobs import job_count
from .recipe import Recipe

_COMPILE_FLAGS = (
    "-std=c++20",
    "-O3",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall",
    "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage",
)
_WERROR_FLAGS = ("-Werror=all-warnings", "-Xcompiler=-Werror", "-Xptxas=--warning-as-error")
# The static runtime's symbols stay private, so they cannot be confused with torch's copy.
_LINK_FLAGS = ("-shared", "--cudart=static", "-Xlinker=--exclude-libs,ALL")

_RULES = """\
rule compile
  command = $nvcc $flags $target -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $in
rule link
  command = $nvcc $link_flags $in -o $out
  description = $out
"""


def _words(words: Iterable[str]) -> str:
    """Quoted for the shell, then for ninja."""
    return shlex.join(words).replace("$", "$$")


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _link_folder(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target.absolute())


def _ninja_file(recipe: Recipe, csrc: Path) -> str:
    host = [f"-ccbin={cxx}"] if (cxx := os.environ.get("CXX")) else []
    flags = [*_COMPILE_FLAGS, *(_WERROR_FLAGS if recipe.werror else ()), "-Icsrc"]
    portable = [flag for each in recipe.architectures for flag in each.gencodes]
    python = ["-isystem", "pybind11", "-isystem", sysconfig.get_path("include")]
    # NVIDIA's wheel keeps its libraries in lib, where its nvcc does not look.
    link_flags = [*_LINK_FLAGS, f"-L{recipe.toolkit.root / 'lib'}", *portable]

    def found(pattern: str) -> list[str]:
        return sorted(f"csrc/{path.relative_to(csrc)}" for path in csrc.rglob(pattern))

    # ninja starts jobs in this order. With the long ones first, no core ends up working alone.
    sources = dict.fromkeys(found("*.cpp"), portable + python)
    sources |= dict.fromkeys(found("*.cu"), portable)
    for unit in sorted(recipe.units, key=lambda unit: unit.effort, reverse=True):
        sources[f"units/{unit.name}.cu"] = [HOPPER_GENCODE] if unit.tier == "hopper" else portable
    sources["units/skipped.cpp"] = portable

    lines = [
        f"nvcc = {_words([str(recipe.toolkit.nvcc), *host])}",
        f"flags = {_words(flags)}",
        f"link_flags = {_words(link_flags)}",
        _RULES,
    ]
    for source, target in sources.items():
        lines += [f"build objects/{source}.o: compile {source} | toolkit"]
        lines += [f"  target = {_words(target)}"]
    lines += [f"build _C.so: link {' '.join(f'objects/{source}.o' for source in sources)}", ""]
    return "\n".join(lines)


def build_module(recipe: Recipe, csrc: Path, workdir: Path, output: Path) -> None:
    """Build in `workdir`, which keeps the objects for next time, and put the module at `output`."""
    jobs = job_count()
    print(
        f"Quire: {len(recipe.units)} kernel units for {' '.join(map(str, recipe.architectures))}, "
        f"{jobs} at a time, with {recipe.toolkit}",
        flush=True,
    )
    (workdir / "units").mkdir(parents=True, exist_ok=True)
    with open(workdir / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Behind these links the commands stay the same from one of pip's temporary environments
        # to the next, and nvcc, which passes paths through a shell, never sees the checkout's.
        _link_folder(workdir / "csrc", csrc)
        _link_folder(workdir / "pybind11", Path(pybind11.get_include()))
        _write_if_changed(workdir / "toolkit", str(recipe.toolkit))
        for unit in recipe.units:
            _write_if_changed(workdir / "units" / f"{unit.name}.cu", unit.text)
        _write_if_changed(workdir / "units/skipped.cpp", skipped.source(recipe.skipped))
        _write_if_changed(workdir / "build.ninja", _ninja_file(recipe, csrc))

        command = [str(Path(ninja.BIN_DIR, "ninja")), f"-j{jobs}"]
        progress = {"NINJA_STATUS": "[%f/%t, %es] "}
        if subprocess.run(command, cwd=workdir, env=progress | dict(os.environ)).returncode:
            raise BuildError("the kernels failed to compile; the compiler's messages are above")

        # A running server has the old module mapped, so it is replaced and not written over.
        output.parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy(workdir / "_C.so", output.with_suffix(".new"))).replace(output)
