"""Read a trace in Mooncake's JSONL format. docs/performance.md describes it."""

import json
from pathlib import Path
from typing import Any

from loads import Load, Request

_MAX_TOKENS = 1 << 24
_BLOCKS = [1 << power for power in range(15)]


def _count(row: dict[str, Any], name: str) -> int:
    if name not in row:
        raise ValueError(f"it has no {name}")
    value = row[name]
    if type(value) not in (int, float) or not 1 <= value <= _MAX_TOKENS or value % 1:
        raise ValueError(
            f"{name} is {json.dumps(value)}; it must be a whole number from 1 to {_MAX_TOKENS}"
        )
    return int(value)


def _id(name: str, value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | float | str) or value != value:
        raise ValueError(f"{name} has {json.dumps(value)}; an id is a number or a string")
    return value


def _request(row: Any, numbers: dict[object, int]) -> Request:
    if not isinstance(row, dict):
        raise ValueError("it is no JSON object; a trace has one for each line")
    length, output = _count(row, "input_length"), _count(row, "output_length")
    if not isinstance(row.get("hash_ids"), list):
        raise ValueError("it needs hash_ids, a list that is empty if the prompt shares nothing")
    ids = (numbers.setdefault(_id("hash_ids", each), len(numbers)) for each in row["hash_ids"])
    return Request(tuple(ids), length, output)


def _fitting(request: Request, blocks: list[int], given: bool) -> list[int]:
    """A prompt's last block, if it is not whole, may have an id or not."""
    count, length = len(request.blocks), request.length
    fit = [b for b in blocks if (count - 1) * b < length and (given or length < (count + 1) * b)]
    if count and not fit:
        sizes = " or ".join(map(str, blocks)) if len(blocks) < 3 else "a power of two"
        raise ValueError(
            f"{count} hash_ids do not make an input_length of {length} in blocks of {sizes} "
            "tokens; give the trace's block size with --trace-block"
        )
    return fit if count else blocks


def read(path: Path, block: int | None = None) -> Load:
    sessions: dict[object, list[Request]] = {}
    numbers: dict[object, int] = {}
    blocks = [block] if block else _BLOCKS
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            row = json.loads(text)
            request = _request(row, numbers)
            blocks = _fitting(request, blocks, given=bool(block))
            session = row.get("session_id")
            key = object() if session is None else _id("session_id", session)
        except UnicodeDecodeError:
            raise ValueError(f"{path}, line {number}: it is not UTF-8") from None
        except json.JSONDecodeError as error:
            cause = f"it is not one JSON object: {error.msg} at column {error.colno}"
            raise ValueError(f"{path}, line {number}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        sessions.setdefault(key, []).append(request)
    if not sessions:
        raise ValueError(f"{path} holds no request")
    if numbers and len(blocks) > 1:
        raise ValueError(f"{path} fits blocks of {blocks} tokens: choose one with --trace-block")
    return Load(tuple(map(tuple, sessions.values())), blocks[0])
