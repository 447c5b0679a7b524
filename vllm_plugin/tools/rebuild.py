"""The command that installs Quire again, from where this copy came."""

import json
import shlex
import sys
from collections.abc import Mapping
from importlib.metadata import distributions
from urllib.parse import unquote, urlparse

from ..builder.errors import BuildError
from ..builder.toolkit import find_toolkit

# A wheel holds no sources, so its user has to fill this in.
UNKNOWN_SOURCE = "PATH_TO_QUIRE_CHECKOUT"


def _record(name: str) -> str:
    """A file that the installer left. A checkout's own egg-info has none, hence the search."""
    texts = (each.read_text(name) for each in distributions(name="vllm-quire"))
    return next(filter(None, texts), "")


def _source(origin: Mapping[str, object]) -> list[str]:
    match origin:
        case {"url": str(url), "vcs_info": {"vcs": vcs, "commit_id": commit}}:
            return [f"{vcs}+{url}@{commit}"]
        case {"url": str(url), "dir_info": dict(info)}:
            return [*(["-e"] if info.get("editable") else []), unquote(urlparse(url).path)]
        case {"url": str(url)} if not url.endswith(".whl"):
            return [url]
    return [UNKNOWN_SOURCE]


def _cuda_home() -> dict[str, str]:
    """An isolated build cannot see a toolkit that lives in this environment."""
    try:
        toolkit = find_toolkit()
    except BuildError:
        return {}  # The build will give the same message.
    return {"CUDA_HOME": str(toolkit.root)} if toolkit else {}


def rebuild_command(variables: Mapping[str, str]) -> str:
    """A shell command. It leaves torch and vLLM alone, and takes no wheel from a cache."""
    if _record("INSTALLER").strip() == "uv":
        install = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]
    else:
        install = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]
    source = _source(json.loads(_record("direct_url.json") or "{}"))
    settings = [
        f"{name}={shlex.quote(text)}" for name, text in {**_cuda_home(), **variables}.items()
    ]
    return " \\\n  ".join([*settings, shlex.join([*install, "-v", "--no-deps", *source])])
