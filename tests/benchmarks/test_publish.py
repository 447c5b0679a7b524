"""The docs hold what the results files say, and the released version's files still open."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import chart
import figures
import publish
import pytest
import scores

from vllm_plugin.tools.bench import ratios, report

RELEASED = Path(__file__).parent / "released"
FILES = figures.read(publish.ROOT / "benchmarks/results")


def released(kind):
    return json.loads((RELEASED / f"{kind}.json").read_text())


def test_the_pages_and_charts_are_what_the_results_give():
    made = publish.pages(publish.ROOT, FILES) | publish.charts(publish.ROOT, FILES)
    stale = [path.name for path, content in made.items() if path.read_bytes() != content]
    assert not stale, "run python benchmarks/publish.py"


@pytest.mark.parametrize(
    ("kind", "load", "engines", "gain"),
    [
        ("engine", "long-nvfp4", ("quire:nvfp4", "default"), 1.72),
        ("engine-latent", "dense batch", ("quire", "default"), 1.01),
        ("serve", "agents", ("quire", "default"), 3.09),
    ],
)
def test_released_engine_results_are_reported_and_drawn(tmp_path, kind, load, engines, gain):
    results = scores.read(RELEASED / f"{kind}.json")
    (row,) = (row for row in results["rows"] if row["load"] == load)
    assert round(scores.ratio(row, *engines), 2) == gain and load in scores.render(results)
    assert f"{gain}x on `{load}`" in figures.gains({kind: results}, kind).replace("\n", " ")
    assert chart.main([str(RELEASED / f"{kind}.json"), str(tmp_path / "chart.svg")]) == 0
    assert f"{gain}x" in (tmp_path / "chart.svg").read_text()


def test_released_kernel_results_are_reported_and_drawn(tmp_path):
    assert "calls back to back" in report.render(released("kernels"))
    assert "llama 32x4k q4" in report.render(released("kernels"))
    assert "calls back to back" in figures.kernels({figures.KERNELS: released("kernels")})
    assert chart.main([str(RELEASED / "kernels.json"), str(tmp_path / "chart.svg")]) == 0
    assert "llama 32x4k q4" in (tmp_path / "chart.svg").read_text()


def test_the_traces_stand_first_beside_vllm_and_its_fp8_and_lossy_caches_are_named(tmp_path):
    def row(load, rates):
        run = {"backend": "X", "first_token_ms": 1500, "per_token_ms": 9, "cache_hits": 0.5}
        runs = {e: run | {"tokens_per_s": n, "all_tokens_per_s": [n]} for e, n in rates.items()}
        return {"load": load, "layers": 32, "setup": {"cache_gib": 44}, "engines": runs}

    rates = {"quire:anchored": 150, "quire": 110, "default:fp8": 120, "default": 100}
    rows = [row("system", {"default": 10, "quire": 70}), row("full", rates), row("coding-3", rates)]
    shutil.copytree(publish.ROOT / "benchmarks/results", tmp_path, dirs_exist_ok=True)
    (tmp_path / figures.TRACES).write_text(json.dumps(FILES[figures.ENGINE] | {"rows": rows}))
    files = figures.read(tmp_path)
    header, _, *lines = figures.engine_headline(files).split("\n\n")[1].splitlines()
    assert header.endswith("| vLLM FP8 (lossy) | Quire | Quire anchored (lossy) |")
    assert lines[0] == "| Three coding agents' trace | 100 | 1.20x | 1.10x | 1.50x |"
    assert lines[4] == "| One system prompt | 10 | - | 7.00x | - |"
    loads = [row["load"] for row in figures.headline_rows(files)]
    assert loads[:3] == ["coding-3", "full", "agents"]
    assert "| `coding-3` | 1,500 / 9.0 / 50% |" in figures.engine(files)
    assert "44 GiB of cache, prefix caching on, one run of each load" in figures.engine(files)
    assert (
        b"Quire anchored (lossy)" in publish.charts(tmp_path, files)[tmp_path / "docs/engine.svg"]
    )


def test_missing_groups_loads_and_times_leave_gaps_and_no_figures():
    files = deepcopy(FILES) | {figures.KERNELS: released("kernels")}
    files[figures.TRACES]["rows"].clear()
    files[figures.KERNELS]["rows"][0] |= {
        "outcomes": {"Quire": {"status": "failed"}, "FA3": {"status": "ok", "us": 5}},
        "ratios": {},
        "over_floor": None,
    }
    for row in files[figures.ENGINE]["rows"]:
        del row["engines"]["quire"]
    made = {name: region(files) for name, region in figures.REGIONS.items()}
    assert {made[n] for n in ("engine-headline", "kernel-headline", "anchored")} == {
        "Not measured."
    }
    assert "| `spec` | FA3 | 1 | - | - | - |" in made["kernels"]
    assert "| `fp8` | - | - |" in made["cache-speeds"]


def test_an_anchored_row_is_held_against_the_fp8_row_of_its_name():
    def row(group, name, us):
        return ratios.row(group, name, 2, 5, {"Quire": {"status": "ok", "us": us}})

    rows = [row("anchored", "a", 10), row("anchored", "b", 20), row("fp8", "b", 30)]
    rows.append(row("fp8", "a", 5))
    table = figures.anchored_speeds({figures.KERNELS: released("kernels") | {"rows": rows}})
    assert "is 0.87x: from 0.50x on `a` to 1.50x on `b`" in table


def test_a_missing_results_file_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    assert publish.main([]) == 2
    assert figures.KERNELS in capsys.readouterr().err


def test_latent_groups_are_held_against_the_faster_of_their_peers():
    def row(group, **times):
        outcomes = {name: {"status": "ok", "us": us} for name, us in times.items()}
        return ratios.row(group, "h16", 2, 5, outcomes)

    results = released("kernels")
    assert "Latent" not in figures.kernel_headline(FILES | {figures.KERNELS: results})
    results["rows"] += [
        row("mla", Quire=10, FA3=40, FlashMLA=20),
        row("mla", Quire=10, FlashMLA=80),
        row("sparse", Quire=10, FA3=15, FlashMLA=30),
    ]
    results["groups"] = ratios.groups(results["rows"])
    made = {
        name: make(FILES | {figures.KERNELS: results}) for name, make in figures.REGIONS.items()
    }
    assert "| `mla` | FA3 or FlashMLA | 2 | 4.00x | 2.00x | 2.00x |" in made["latent"]
    assert "`mla`" not in made["kernels"]
    headline = " ".join(made["kernel-headline"].split())
    assert "FA3 and FlashMLA is 4.00x on dense decodes and 1.50x on sparse ones" in headline
    assert "Best MLA" in report.render(results)
    assert b"FlashMLA" in chart.image(chart.draw(results), "svg")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!-- figures: nothing -->\n<!-- end -->\n", "asks for 'nothing'"),
        ("<!-- figures: engine -->\nProse.\n<!-- figures: kernels -->\n<!-- end -->\n", "lacks"),
    ],
)
def test_a_bad_region_is_refused(tmp_path, text, cause):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(ValueError, match=cause):
        publish.rewrite(tmp_path / "page.md", FILES)
