"""`quire config --check`: the variants that config files yield, and their mistakes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...catalog import config_file
from ...catalog.variants import KINDS, LatentVariant


def _report(path: Path, kind: str | None) -> dict[str, Any]:
    readings = {name: config_file.parse(variant, path) for name, variant in KINDS.items()}
    if kind is None:
        named = [each for each in readings if each in path.name.lower()]
        fewest = min(len(config.mistakes) for config in readings.values())
        fitting = [each for each, config in readings.items() if len(config.mistakes) == fewest]
        kinds = named if len(named) == 1 else fitting
        if len(kinds) != 1:
            raise ValueError(
                f"neither the name nor the lines of {path} tell its kind; "
                "add --kind prefill, --kind decode or --kind latent"
            )
        (kind,) = kinds
    config = readings[kind]
    return {
        "file": str(path),
        "kind": kind,
        "variants": [str(variant) for variant in config.variants],
        "mistakes": [{"line": m.line, "text": m.text, "cause": m.cause} for m in config.mistakes],
    }


def check_files(names: Sequence[str], kind: str | None, as_json: bool) -> int:
    reports = [_report(config_file.locate(name), kind) for name in names]
    if as_json:
        print(json.dumps({"files": reports}, indent=2))
    else:
        for report in reports:
            path, variants, mistakes = report["file"], report["variants"], report["mistakes"]
            print(f"{path}: {report['kind']} variants: {len(variants)}, mistakes: {len(mistakes)}")
            if not variants:
                print("  (the file lists no variant)")
            for variant in variants:
                print(f"  {variant}")
            for mistake in mistakes:
                print(config_file.Mistake(path, **mistake))
    # A model without a cache needs no decode kernel, but all except sparse ones need prefill.
    empty = any(each["kind"] == "prefill" and not each["variants"] for each in reports)
    latent = (Path(each["file"]) for each in reports if each["kind"] == "latent")
    if any(v.sparse for path in latent for v in config_file.parse(LatentVariant, path).variants):
        empty = False
    return int(empty or any(report["mistakes"] for report in reports))
