"""Reading traces, as users save them."""

import json

import pytest
import traces


def line(length=1100, ids=(7, 8), **others):
    return json.dumps({"input_length": length, "output_length": 5, "hash_ids": ids} | others)


@pytest.fixture
def read(tmp_path):
    def read(text, block=None):
        (tmp_path / "t.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        return traces.read(tmp_path / "t.jsonl", block)

    return read


LINES = [line(session_id=1), line(1400, (7, 8, 9), timestamp=3), line(600, (7,), session_id=1)]


def test_equal_ids_are_equal_tokens_and_the_rest_is_fresh(read):
    load = read("\n".join(LINES))
    (first, third), (second,) = ([list(p) for p in each] for each in load.prompts(1 << 20))
    assert (load.block, len(first), len(second), len(third)) == (512, 1100, 1400, 600)
    assert first[:1024] == second[:1024] and first[:512] == third[:512]
    assert first[1024] != second[1024] and first[512] != third[512] != first[1024]


def test_a_bom_crlf_and_blank_lines_change_nothing(read):
    assert read("\ufeff" + " \r\n\r\n".join(LINES) + "\r\n") == read("\n".join(LINES))


def test_a_block_size_that_the_lengths_do_not_show_must_be_given(read):
    with pytest.raises(ValueError, match="choose one with --trace-block"):
        read(line(100, [1]))
    assert read(line(100, [1]), 20).block == 20


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not one JSON object"),
        ("[1]", "no JSON object"),
        (b"\xff\xfe", "not UTF-8"),
        ('{"input_length": 5}', "no output_length"),
        (line(0), "input_length is 0"),
        (line("1100"), 'input_length is "1100"'),
        (line(output_length=1.5), "output_length is 1.5"),
        (line(ids=None), "needs hash_ids"),
        (line(ids=[7, None]), "hash_ids has null"),
        (line(session_id=[1]), "session_id has"),
        (line(100), "2 hash_ids do not make an input_length of 100"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, text, cause):
    bad = text if isinstance(text, bytes) else text.encode()
    with pytest.raises(ValueError, match=f"t.jsonl, line 3: .*{cause}"):
        read(line().encode() + b"\n\n" + bad)


def test_an_empty_trace_is_refused(read):
    with pytest.raises(ValueError, match="holds no request"):
        read("\n")
