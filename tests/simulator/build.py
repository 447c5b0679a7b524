"""Compiles the variants of tests/configs for the simulator, with the host's compiler."""

import fcntl
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11

from vllm_plugin.builder.jobs import job_count
from vllm_plugin.builder.units import parse_dtypes, translation_units
from vllm_plugin.catalog.config_file import load
from vllm_plugin.catalog.variants import KINDS

ROOT = Path(__file__).parents[2]
WORKDIR = ROOT / "build" / "simulator"

FLAGS = [
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"),
    "-U_FORTIFY_SOURCE",  # Its longjmp refuses to change stacks.
    *("-I.", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")),
    *shlex.split(os.environ.get("CXXFLAGS", "")),
]

RULES = """\
rule compile
  command = $cxx $level -MD -MF $out.d -x c++ -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $in
rule link
  command = $cxx -shared $in -o $out
  description = $out
"""


def _write_if_changed(name, text):
    path = WORKDIR / name
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _stage():
    """Lays the simulator over csrc/, and returns each source with its optimisation level."""
    model = Path(__file__).parent
    csrc = ROOT / "csrc"
    names = sorted(str(path.relative_to(csrc)) for path in csrc.rglob("*.*"))
    for name in names:
        modelled = name.startswith("ptx/")
        _write_if_changed(name, '#include "ptx.h"\n' if modelled else (csrc / name).read_text())
    for path in [*model.glob("*.h"), *model.glob("*.cpp")]:
        _write_if_changed(path.name, path.read_text())

    configs = Path(os.environ.get("QUIRE_TEST_CONFIGS", ROOT / "tests" / "configs"))
    files = ((kind, configs / f"{name}.conf") for name, kind in KINDS.items())
    variants = [variant for kind, path in files for variant in load(kind, path).variants]
    units = translation_units(variants, parse_dtypes((configs / "dtypes.txt").read_text()), True)
    for unit in units:
        _write_if_changed(f"{unit.name}.cu", unit.text)
    sources = {name: "-O1" for name in names if name.endswith((".cpp", ".cu"))}
    sources |= {f"{unit.name}.cu": "-O1" for unit in units}
    return sources | {path.name: "-O3" for path in sorted(model.glob("*.cpp"))}


def build():
    """The path of the module, which is rebuilt as far as its sources have changed."""
    WORKDIR.mkdir(parents=True, exist_ok=True)
    with open(WORKDIR / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources = _stage()
        compiler = shlex.join([os.environ.get("CXX", "g++"), *FLAGS]).replace("$", "$$")
        lines = [f"cxx = {compiler}", RULES]
        lines += [f"build {name}.o: compile {name}\n  level = {o}" for name, o in sources.items()]
        lines += [f"build _C.so: link {' '.join(f'{name}.o' for name in sources)}\n"]
        _write_if_changed("build.ninja", "\n".join(lines))
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), f"-j{job_count()}"], cwd=WORKDIR, check=True)
    return WORKDIR / "_C.so"
