"""The docs hold what the results files say, and the released version's files still open."""

import json
from copy import deepcopy
from pathlib import Path

import chart
import figures
import publish
import pytest

from benchmarks import engine
from vllm_plugin.tools.bench import ratios, report

RELEASED = Path(__file__).parent / "released"
FILES = figures.read(publish.ROOT / "benchmarks/results")


def released(kind):
    return json.loads((RELEASED / f"{kind}.json").read_text())


def test_the_pages_and_charts_are_what_the_results_give():
    made = publish.pages(publish.ROOT, FILES) | publish.charts(publish.ROOT, FILES)
    stale = [path.name for path, content in made.items() if path.read_bytes() != content]
    assert not stale, "run python benchmarks/publish.py"


def test_released_results_are_reported_and_drawn(tmp_path):
    assert "calls back to back" in report.render(released("kernels"))
    assert "llama 32x4k q4" in report.render(released("kernels"))
    assert "1.722x" in engine.render(released("engine"))
    for kind, label in (("kernels", "llama 32x4k q4"), ("engine", "1.72x")):
        assert chart.main([str(RELEASED / f"{kind}.json"), str(tmp_path / f"{kind}.svg")]) == 0
        assert label in (tmp_path / f"{kind}.svg").read_text()


def test_a_table_gives_its_figures_and_how_they_were_made():
    row = next(row for row in released("engine")["rows"] if row["load"] == "long-nvfp4")
    rows = [row | {"layers": 8}, row | {"load": "long", "ratio": None}]
    table = figures.REGIONS["engine-long"]({figures.LONG: released("engine") | {"rows": rows}})
    assert "| `long-nvfp4` | 8 | 1.72x | 10,798 / 6,270 |" in table and "`long`" not in table
    assert "vLLM 0.35.0" in table and "the median of 3 runs" in table
    assert "calls back to back" in figures.kernels({figures.KERNELS: released("kernels")})


def test_missing_groups_loads_and_times_leave_gaps_and_no_figures():
    files = deepcopy(FILES) | {figures.KERNELS: released("kernels")}
    files[figures.KERNELS]["overheads"] = []
    files[figures.KERNELS]["rows"][0] |= {
        "outcomes": {"Quire": {"status": "failed"}, "FA3": {"status": "ok", "us": 5}},
        "ratios": {},
        "over_floor": None,
    }
    for row in files[figures.ENGINE]["rows"]:
        row |= {"quire": None, "ratio": None}
    made = {name: region(files) for name, region in figures.REGIONS.items()}
    assert {made[n] for n in ("engine-headline", "kernel-headline", "overheads")} == {
        "Not measured."
    }
    assert "| `spec` | FA3 | 1 | - | - | - |" in made["kernels"]
    assert "| `fp8` | - | - |" in made["cache-speeds"]


def test_an_anchored_row_is_held_against_the_fp8_row_of_its_name():
    def row(group, name, us):
        return ratios.row(group, name, 2, 5, {"Quire": {"status": "ok", "us": us}})

    rows = [row("anchored", "a", 10), row("anchored", "b", 20), row("fp8", "b", 30)]
    table = figures.anchored_speeds({figures.KERNELS: released("kernels") | {"rows": rows}})
    assert "| a | 10.0 | - | - |\n| b | 20.0 | 30.0 | 1.50x |" in table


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
    assert "| `sparse` | h16 | 10.0 | 15.0 |" in made["latent"]
    assert "`mla`" not in made["kernels"] + made["every-row"]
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
