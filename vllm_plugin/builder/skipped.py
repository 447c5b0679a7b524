"""The config lines that a build skipped. pip hides warnings, so the module carries them too."""

import ctypes
import json
from collections.abc import Sequence


def source(lines: Sequence[str]) -> str:
    """C++ that holds the lines. Every byte is escaped, so none can be read as code."""
    text = "".join(f"\\{byte:03o}" for byte in json.dumps(lines).encode())
    return (
        'extern "C" __attribute__((visibility("default"))) const char* quire_skipped_lines() {\n'
        f'  return "{text}";\n'
        "}\n"
    )


def read(module_path: str) -> list[str]:
    function = ctypes.CDLL(module_path).quire_skipped_lines
    function.restype = ctypes.c_char_p
    return list(json.loads(function()))
