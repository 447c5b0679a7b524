"""Compiles the kernels that the config files list. See docs/kernel-configs.md."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).absolute().parent
sys.path.insert(0, str(ROOT))

from vllm_plugin.builder.compile import build_module  # noqa: E402
from vllm_plugin.builder.errors import BuildError  # noqa: E402
from vllm_plugin.builder.recipe import recipe_from_environment  # noqa: E402

try:
    RECIPE = recipe_from_environment()
except (BuildError, ValueError) as error:
    sys.exit(f"error: {error}")


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        assert RECIPE is not None
        output = Path(self.get_ext_fullpath(ext.name))
        try:
            # Not self.build_temp, which pip discards after an editable install.
            build_module(RECIPE, ROOT / "csrc", ROOT / "build/kernels", output)
        except BuildError as error:
            sys.exit(f"error: {error}")


setup(
    packages=[*find_packages(include=["vllm_plugin*"]), "vllm_plugin.configs"],
    package_dir={"vllm_plugin": "vllm_plugin", "vllm_plugin.configs": "configs"},
    package_data={"vllm_plugin": ["py.typed"], "vllm_plugin.configs": ["*.conf"]},
    include_package_data=False,
    ext_modules=[Extension("vllm_plugin._C", sources=[])] if RECIPE else [],
    cmdclass={"build_ext": BuildKernels},
)
