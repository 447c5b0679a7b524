"""The config parser and the presets."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from vllm_plugin.catalog import config_file
from vllm_plugin.catalog.config_file import PRESETS, ConfigError, all_variants, load, parse
from vllm_plugin.catalog.selection import needed_decode, needed_prefill
from vllm_plugin.catalog.variants import DecodeVariant, LatentVariant, PrefillVariant
from vllm_plugin.core.spec import MAX_HEAD_SIZE, AttentionSpec

LINE = "128,true,true,false,false,false,true"
VARIANT = PrefillVariant(128, True, True, False, False, False, True)


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    monkeypatch.delenv("QUIRE_STRICT_CONFIG", raising=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "kernels.conf"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    ("kind", "line", "cause"),
    [
        (PrefillVariant, "128", "1 field, but a line has 7"),
        (PrefillVariant, "128,true,true,false,false,false", "6 fields"),
        (PrefillVariant, "64,true,true,false,false,false,true,extra", "8 fields"),
        (PrefillVariant, "128,true,true,false,false,false,", "6 fields"),
        (PrefillVariant, "128,true,,false,false,false,true", "bad boolean '' for causal"),
        (PrefillVariant, "192,false,true,false,false,false,true", "b16 needs paged"),
        (PrefillVariant, "80,true,true,false,false,false,true", "bad size '80' for headsize"),
        (PrefillVariant, "64>//,true,true,false,false,false,true", "bad size '64>//'"),
        (DecodeVariant, LINE, "7 fields, but a line has 6"),
        (DecodeVariant, "4,128,16,true,false,false", "bad size '4' for qgroup"),
        (DecodeVariant, "8,128,48,true,false,false", "bad size '48' for pagesize"),
        (DecodeVariant, "32,256,16,true,false,false", "qgroup of at most 16"),
        (LatentVariant, "48,false,false", "bad size '48' for rows"),
        (LatentVariant, "16,true,true", "sparse takes no prefill"),
    ],
)
def test_malformed_line_is_skipped_with_file_line_and_cause(
    kind, line, cause, saved, caplog, monkeypatch
):
    valid = {PrefillVariant: LINE, DecodeVariant: "8,64,16,true,false,false"}
    good = valid.get(kind, "8,true,false")
    path = saved(f"# comment\n\n{line}\n{good}\n")
    assert [str(variant) for variant in load(kind, path).variants] == [good]
    (warning,) = caplog.messages
    assert f"{path}:3:" in warning and cause in warning

    monkeypatch.setenv("QUIRE_STRICT_CONFIG", "1")
    with pytest.raises(ConfigError) as error:
        load(kind, path)
    assert f"{path}:3:" in str(error.value) and cause in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n\r\n",
        f"# old Mac\r{LINE}\r",
        " 128 , TRUE,True,\tfalse,false,False , true  # Llama\n",
        f"# 注释 \u2028 still a comment \x0c \x85 🙂\n{LINE}\n",
        f"{LINE}\n{LINE.upper()}\n",
        LINE.replace(",", ";"),
        LINE.replace(",", "\t"),
        "128,1,1,0,0,0,1",
        "128 yes yes no no no yes",
        f"headsize,paged,causal,local,sink,lse,b16\n{LINE},,\n,,,,,,,,\n",
        '"128","true","true","false","false","false","true"',
        f"#64,1,1,0,0,0,1\n# was 256,1,1,0,0,0,1\n{LINE}",
    ],
)
def test_files_as_people_save_them(text, saved, caplog):
    assert load(PrefillVariant, saved(text)).variants == [VARIANT]
    assert not caplog.messages


@pytest.mark.parametrize("ending", ["", "\n", " # Llama\n"])
@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff# Next\n", "# Next\n"])
@pytest.mark.parametrize("first", [LINE, "128,1,1,0,0,0,1", "all"])
@pytest.mark.parametrize("second", ["192,true,true,true,true,true,false", "all"])
def test_joined_files_list_what_both_did(first, ending, start, second, saved):
    both = sorted({v for one in (first, second) for v in load(PrefillVariant, saved(one)).variants})
    joined = parse(PrefillVariant, saved(first + ending + start + second))
    assert joined == config_file.Config(both, [])


@pytest.mark.parametrize("comment", ["# Llama", "# Block size 16", f"# {LINE}", "# The end."])
def test_a_line_that_joining_put_in_a_comment_is_reported(comment, saved):
    lost = "64,true,true,true,true,true,false"
    (mistake,) = parse(PrefillVariant, saved(f"{LINE} {comment}{lost} # Mine\n")).mistakes
    assert f"runs into {lost}" in mistake.cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("128|true|true", "(?s)has no valid line.*1 field"),
        (f"headsize,causal,paged,local,sink,lse,b16\n{LINE}", "the columns must be"),
    ],
)
def test_a_file_that_cannot_be_understood_is_an_error(text, cause, saved):
    with pytest.raises(ConfigError, match=cause):
        load(PrefillVariant, saved(text))


def test_version_1_files_list_what_they_did(monkeypatch):
    monkeypatch.setenv("QUIRE_STRICT_CONFIG", "1")
    folder = Path(__file__).parent / "version1"
    expected = json.loads((folder / "variants.json").read_text())
    assert len(expected) == 3
    for name, lines in expected.items():
        kind = DecodeVariant if "decode" in name else PrefillVariant
        assert [str(variant) for variant in load(kind, folder / name).variants] == lines


def test_unreadable_files_are_errors(saved, tmp_path):
    with pytest.raises(ConfigError, match="not UTF-8"):
        load(PrefillVariant, saved(LINE.encode("utf-16")))
    with pytest.raises(ConfigError, match=r"absent\.conf: No such file"):
        load(DecodeVariant, tmp_path / "absent.conf")


def test_a_bare_name_may_be_a_preset_but_the_users_file_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "chunk_prefill_full.conf"
    assert config_file.locate(name) == PRESETS / name
    assert not config_file.locate(f"elsewhere/{name}").exists()
    (tmp_path / name).write_text(LINE)
    assert load(PrefillVariant, config_file.locate(name)).variants == [VARIANT]


def test_all_is_exactly_what_the_dispatcher_can_reach():
    prefill, decode = set(), set()
    flag = (False, True)
    for size, block_size, causal, window, sinks, lse, group in product(
        range(8, MAX_HEAD_SIZE + 1, 24),
        (None, 16, 32, 48, 64, 512),
        flag,
        ((-1, -1), (7, -1), (-1, 0), (-1, 3)),
        flag,
        flag,
        (1, 12, 71),
    ):
        spec = AttentionSpec(
            num_heads=group,
            num_kv_heads=1,
            head_size=size,
            head_size_v=size,
            dtype=torch.bfloat16,
            kv_dtype=torch.bfloat16,
            block_size=block_size,
            causal=causal,
            window=window,
            sinks=sinks,
            lse=lse,
        )
        prefill.add(needed_prefill(spec))
        if block_size:
            decode.update(needed_decode(spec, queries) for queries in (1, 4, 17))
    assert load(PrefillVariant, PRESETS / "chunk_prefill_full.conf").variants == sorted(prefill)
    assert load(DecodeVariant, PRESETS / "paged_decode_full.conf").variants == sorted(decode)


def test_parser_and_builder_import_without_torch():
    code = (
        "import sys, vllm_plugin.builder.recipe, vllm_plugin.builder.compile;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=PRESETS.parent).returncode == 0


fuzz = settings(
    max_examples=200,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
one_line = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=20)
spaces = st.text(" \t", max_size=2)
KINDS = [(kind, all_variants(kind)) for kind in (PrefillVariant, DecodeVariant)]


@pytest.mark.parametrize(("kind", "every"), KINDS, ids=["prefill", "decode"])
@seed(1)
@fuzz
@given(data=st.data())
def test_any_spelling_gives_the_same_variants(kind, every, saved, data):
    variants = data.draw(st.lists(st.sampled_from(every), max_size=4))
    text = data.draw(st.sampled_from(["", "\ufeff"]))
    for variant in variants:
        case = data.draw(st.sampled_from([str.lower, str.upper, str.title]))
        text += f"{data.draw(spaces)},{data.draw(spaces)}".join(case(str(variant)).split(","))
        text += data.draw(spaces | one_line.map("#{}".format))
        text += data.draw(st.sampled_from(["\n", "\r\n", "\n\n"]))
    assert parse(kind, saved(text)) == config_file.Config(sorted(set(variants)), [])


words = st.sampled_from(["true", "false", "8", "32", "64", "256", "", "-64", "2", "６４"])  # noqa: RUF001


@pytest.mark.parametrize(("kind", "every"), KINDS, ids=["prefill", "decode"])
@seed(2)
@fuzz
@given(data=st.data())
def test_a_damaged_line_is_a_reachable_variant_or_a_mistake(kind, every, saved, data):
    lines = []
    for variant in data.draw(st.lists(st.sampled_from(every), max_size=4)):
        fields = str(variant).split(",")
        at = data.draw(st.integers(1, len(fields)))
        junk = words | st.text("abc-.7é", max_size=5)
        fields[at : at + 1] = data.draw(st.lists(junk, max_size=2))
        lines.append(",".join(fields))
    config = parse(kind, saved("\n".join(lines)))

    valid = {str(variant): variant for variant in every}
    plain = [line.rstrip(",") for line in lines]
    assert config.variants == sorted({valid[line] for line in plain if line in valid})
    assert [m.line for m in config.mistakes] == [
        number for number, line in enumerate(plain, 1) if line not in valid
    ]
