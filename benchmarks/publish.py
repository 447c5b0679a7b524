"""Rewrite the charts, and the figures in the README and the docs, from benchmarks/results/.

In Markdown it replaces the lines between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import chart
import figures
from loads import CONTESTS

from vllm_plugin.tools.bench.output import describe

ROOT = Path(__file__).resolve().parents[1]
_START = "<!-- figures:"
_REGION = re.compile(rf"^({_START} (\S+) -->\n)(?:(?!{_START}).*\n)*?(<!-- end -->)$", re.MULTILINE)


def rewrite(page: Path, files: figures.Files) -> str:
    def region(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        if name not in figures.REGIONS:
            raise ValueError(f"{page} asks for {name!r}; there are {', '.join(figures.REGIONS)}")
        return f"{start}\n{figures.REGIONS[name](files)}\n\n{end}"

    text, count = _REGION.subn(region, page.read_text("utf-8"))
    if count != len(re.findall(f"^{_START}", text, re.MULTILINE)):
        raise ValueError(f"{page} has a region that is malformed, or lacks its <!-- end -->")
    return text


def pages(root: Path, files: figures.Files) -> dict[Path, bytes]:
    paths = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    return {path: rewrite(path, files).encode() for path in paths}


def charts(root: Path, files: figures.Files) -> dict[Path, bytes]:
    traces = [row for row in figures.headline_rows(files) if row["load"] not in CONTESTS]
    loads = chart.draw_engine(traces, describe(files[figures.TRACES]["machine"]))
    return {
        root / "docs/speed.svg": chart.image(chart.draw(files[figures.KERNELS]), "svg"),
        root / "docs/engine.svg": chart.image(loads, "svg"),
    }


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    try:
        files = figures.read(ROOT / "benchmarks/results")
        for path, content in (pages(ROOT, files) | charts(ROOT, files)).items():
            if not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)
                print(f"wrote {path.relative_to(ROOT)}")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
