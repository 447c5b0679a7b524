"""Finding a CUDA toolkit that can compile the kernels."""

import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

OLDEST = (12, 8)


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int]

    @property
    def root(self) -> Path:
        return self.nvcc.parent.parent

    def __str__(self) -> str:
        return f"CUDA {self.version[0]}.{self.version[1]} ({self.nvcc})"


def _probe(nvcc: Path) -> Toolkit:
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    release = re.search(r"release (\d+)\.(\d+)", answer.stdout)
    if release is None:
        raise BuildError(f"`{nvcc} --version` names no release: {answer.stdout}{answer.stderr}")
    return Toolkit(nvcc, (int(release[1]), int(release[2])))


def _candidates() -> list[Path]:
    if home := os.environ.get("CUDA_HOME", "").strip():
        nvcc = Path(home).expanduser().absolute() / "bin/nvcc"
        if not nvcc.is_file():
            raise BuildError(
                f"CUDA_HOME is {home!r}, but there is no {nvcc}; correct or unset it, or set "
                "QUIRE_NO_KERNELS=1 to install the PyTorch fallback alone"
            )
        return [nvcc]
    # The last is NVIDIA's wheel, which vLLM installs.
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvcc")
    found = map(shutil.which, ("nvcc", "/usr/local/cuda/bin/nvcc", str(wheel)))
    return [Path(nvcc).resolve() for nvcc in found if nvcc]


def find_toolkit() -> Toolkit | None:
    """CUDA_HOME's toolkit, or else the first that is new enough. None if there is no nvcc."""
    toolkits = [_probe(nvcc) for nvcc in _candidates()]
    usable = next((toolkit for toolkit in toolkits if toolkit.version >= OLDEST), None)
    if toolkits and usable is None:
        raise BuildError(
            f"{toolkits[0]} is too old; point CUDA_HOME at CUDA {OLDEST[0]}.{OLDEST[1]} or newer, "
            "or set QUIRE_NO_KERNELS=1 to install the PyTorch fallback alone"
        )
    return usable
