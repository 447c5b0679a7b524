"""Which GPUs a build is for."""

import logging
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from .errors import BuildError

logger = logging.getLogger(__name__)

HOPPER_GENCODE = "-gencode=arch=compute_90a,code=sm_90a"


@dataclass(frozen=True, order=True)
class Architecture:
    number: int  # 86 for compute capability 8.6.
    ptx: bool = False  # Also embed PTX, which the driver can compile for later GPUs.

    @property
    def gencodes(self) -> list[str]:
        kinds = ["sm", "compute"] if self.ptx else ["sm"]
        return [f"-gencode=arch=compute_{self.number},code={k}_{self.number}" for k in kinds]

    def __str__(self) -> str:
        return f"{self.number // 10}.{self.number % 10}{'+PTX' if self.ptx else ''}"


def parse_architectures(text: str) -> list[Architecture]:
    """A TORCH_CUDA_ARCH_LIST. A suffix as in 9.0a is dropped: the tier decides it."""
    wants_ptx: dict[int, bool] = {}
    for word in re.findall(r"[^\s,;]+", text):
        match = re.fullmatch(r"([0-9]{1,2})\.([0-9])[af]?(\+ptx)?", word.lower())
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST has {word!r}; it lists compute capabilities, as in "
                "'8.0 9.0 12.0+PTX'"
            )
        number = int(match[1] + match[2])
        wants_ptx[number] = wants_ptx.get(number, False) or bool(match[3])
    return sorted(Architecture(*item) for item in wants_ptx.items())


def visible_gpus() -> str:
    """The compute capabilities that the driver reports, one a line."""
    if shutil.which("nvidia-smi") is None:
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.stdout if answer.returncode == 0 else ""


def target_architectures() -> list[Architecture]:
    """TORCH_CUDA_ARCH_LIST, or this machine's GPUs, or A100 and H100; less those before 8.0."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or visible_gpus()
    wanted = parse_architectures(listed) or parse_architectures("8.0 9.0")
    if too_old := [str(each) for each in wanted if each.number < 80]:
        logger.warning("warning: the kernels need 8.0 or newer; skipping %s", " ".join(too_old))
    return [each for each in wanted if each.number >= 80]
