"""From the runs of `vllm bench serve` to the table in the docs. No server is started."""

import figures
import online


def run(rate):
    times = {name: rate / 100 + index for index, name in enumerate(online.TIMES)}
    return {"output_throughput": rate, **times}


def test_the_table_gives_each_servers_median_run():
    runs = {"quire": [run(9000), run(3000), run(4000)], "default": [run(2000), run(1), run(2500)]}
    results = {
        "machine": {"gpu": "stand-in", "date": "2000-01-01", "quire": "0"},
        "backends": {"default": "FLASH_ATTN"},
        "layers": 32,
        "repeats": 3,
        "rows": [online.row("documents", runs)],
    }
    table = figures.REGIONS["serve"]({figures.ONLINE: results})
    cells = "2.00x | 4,000 / 2,000 | 40 / 20 | 41 / 21 | 42.0 / 22.0 | 43.0 / 23.0"
    assert f"| `documents` | {cells} |" in table
    assert "Quire / FLASH_ATTN" in table and "dummy weights" in table
    assert "prefix caching on, the median of 3 runs" in table
    assert figures.REGIONS["serve"]({figures.ONLINE: results | {"rows": []}}) == "Not measured."


def test_a_load_has_the_sizes_that_it_has_offline():
    assert set(online.bench_flags(online.LOADS["documents"])) >= {
        "--prefix-repetition-prefix-len=16384",
        "--prefix-repetition-suffix-len=100",
        "--prefix-repetition-output-len=256",
        "--prefix-repetition-num-prefixes=4",
        "--num-prompts=64",
    }
