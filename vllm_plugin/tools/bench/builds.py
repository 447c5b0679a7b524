"""Other builds of Quire, loaded beside this one so that all read the very same tensors."""

import sys
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from inspect import signature
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import vllm_plugin

from ...core.spec import AttentionSpec
from .case import Cache, Case
from .contender import Quire, Unsupported
from .reference import Check, Errors
from .workloads import LLAMA, Workload

_PACKAGE, _MODULE = "vllm_plugin", "vllm_plugin._C"
_aliases = (f"quire_build_{number}" for number in count())


def _arguments(spec: AttentionSpec) -> dict[str, Any]:
    """The fewest that make this spec, since an earlier build knows fewer."""
    given = {each.name: getattr(spec, each.name) for each in fields(spec) if each.init}
    for name in reversed(list(given)):
        others = {key: value for key, value in given.items() if key != name}
        with suppress(TypeError, ValueError):
            if AttentionSpec(**others) == spec:
                given = others
    return given


class Build(Quire):
    """A subclass has the `name` and `package` of one build."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        if not self._shares():
            del self.planning["block_table"]

    @classmethod
    def _shares(cls) -> bool:
        return "block_table" in signature(cls.package.plan_attention).parameters

    @classmethod
    def spec_for(cls, workload: Workload) -> Any:
        known = signature(cls.package.AttentionSpec).parameters.keys()
        arguments = _arguments(replace(workload.spec, max_seqlen_k=0, max_seqlen_q=0))
        arguments |= {name: size for name, size in workload.room.items() if name in known}
        if unknown := arguments.keys() - known:
            raise Unsupported(f"its AttentionSpec has no {' or '.join(sorted(unknown))}")
        if workload.prefixes and not cls._shares():
            raise Unsupported("its plan_attention takes no block_table, so it shares no prefix")
        try:
            return cls.package.AttentionSpec(**arguments)
        except ValueError as error:
            raise Unsupported(str(error)) from None

    def call(self, cache: Cache) -> None:
        try:
            super().call(cache)
        except self.package.FallbackError as error:
            raise Unsupported(str(error)) from None

    def errors(self, check: Check) -> Errors:
        errors = super().errors(check)
        self.plan()  # Raises any fault that this build's kernels recorded.
        return errors


@cache  # A compiled module can be initialised only once.
def _import(root: Path, place: torch.device) -> ModuleType:
    """Under a name of its own: pybind11 would answer a second `vllm_plugin._C` with the first."""
    alias = _PACKAGE
    if root != Path(vllm_plugin.__file__).resolve().parent:
        alias = next(_aliases)
        spec = spec_from_file_location(alias, root / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[alias] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    if find_spec(f"{alias}._C") is None:
        raise ValueError(f"{root} has no compiled module _C for this Python: build it first")

    # A build asks for its module once, by its full name, when it first meets a GPU.
    package, module = sys.modules[alias], import_module(f"{alias}._C")
    own, sys.modules[_MODULE] = sys.modules.get(_MODULE), module
    try:
        package.workspace_bytes(package.AttentionSpec(**_arguments(LLAMA)), 1, place)
    finally:
        del sys.modules[_MODULE]
        if own is not None:
            sys.modules[_MODULE] = own
    return package


def load(folder: Path, name: str, place: torch.device) -> type[Build]:
    root = (folder / _PACKAGE).resolve()
    if not (root / "__init__.py").is_file():
        raise ValueError(f"{folder} holds no {_PACKAGE}: name a checkout or an unpacked wheel")
    try:
        return type("Build", (Build,), {"name": name, "package": _import(root, place)})
    except ImportError as error:
        raise ValueError(f"the build in {folder} does not load: {error}") from error
