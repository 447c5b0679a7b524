"""How the soak judges what it saw. No server is started."""

import pytest
import soak
from chats import Chat, new_chats

MINE, YOURS = "apple bear bird boat", "wolf zebra tiger moon"
SOUND = {
    "kv_cache_dtype": "skim",
    "long_chats": 4,
    "drafts": 3,
    "skim_prompt_keys_seen": 9,
    "skim_decode_keys_seen": 9,
    "accepted_drafts": 9,
    "index_faults": 0,
    "fallback_calls": 0,
    "keys_seen": 1000,
    "keys_read": 300,
    "preemptions": 5,
    "forked_requests": 4,
    "cancelled_requests": 2,
    "asked_tokens": 900,
    "generated_tokens": 800,
    "answers": {"own": 95, "foreign": 0, "neither": 5},
    "growth_mib": {"server_host": 3, "worker_host": -20, "gpu_tensors": 0},
}


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (f" {MINE}\nPassword: {MINE}", "own"),
        ('"Apple, bear, bird, boat".', "own"),
        (f" {YOURS}", "foreign"),
        (f" {MINE}\nPassword: {YOURS}", "foreign"),
        (" apple bear tiger moon", "neither"),
        ("", "neither"),
    ],
)
def test_an_answer_is_foreign_if_any_part_of_it_is(answer, kind):
    assert soak.owner(answer, MINE, {MINE, YOURS}) == kind


def test_answers_are_held_against_the_passwords_of_all_chats():
    figures = soak.tally([Chat("", MINE, [MINE, "?", YOURS]), Chat("", YOURS, [YOURS])])
    assert figures["answers"] == {"own": 2, "foreign": 1, "neither": 1}
    assert figures["odd_answers"] == [("foreign", MINE, YOURS), ("neither", MINE, "?")]


def test_a_flawless_answer_repeats_its_line_to_the_end():
    chat = Chat("", MINE)
    assert chat.flawless(f" {MINE}\nPassword: {MINE}\nPassword: apple")
    assert not chat.flawless(f" {MINE}\nPassword: apple wolf") and not chat.flawless("")


def test_no_password_is_used_twice(monkeypatch):
    monkeypatch.setattr("chats._WORDS", "a b c d")  # These make 24.
    first = new_chats(12, ["x", "y"], [])
    both = first + new_chats(12, ["x", "y"], first)
    assert len({chat.password for chat in both}) == 24
    assert [chat.system for chat in first] == 6 * ["x", "y"]


@pytest.mark.parametrize(
    ("sizes", "grown"),
    [
        ([10, 50, 90, 100, 100, 100, 100, 100, 100], 0),
        ([100, 100, 100, 100, 100, 100, 100, 100, 900], 0),
        ([100, 110, 120, 130, 140, 150, 160, 170, 180], 30),
        ([10, 100, 107], 7),
    ],
)
def test_a_leak_is_growth_but_warm_up_and_a_spike_are_not(sizes, grown):
    assert soak.growth(sizes) == grown


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"index_faults": 1}, "bad index"),
        ({"fallback_calls": 1}, "PyTorch"),
        ({"keys_read": 1000}, "no prefix"),
        ({"preemptions": 0}, "preempted"),
        ({"skim_prompt_keys_seen": 0}, "no prompt was skimmed"),
        ({"skim_decode_keys_seen": 0}, "no decode was skimmed"),
        ({"accepted_drafts": 0}, "no draft"),
        ({"forked_requests": 0}, "n > 1"),
        ({"cancelled_requests": 0}, "cancelled"),
        ({"generated_tokens": 900}, "cut short"),
        ({"answers": {"own": 999, "foreign": 1, "neither": 0}}, "another chat's"),
        ({"answers": {"own": 50, "foreign": 0, "neither": 50}}, "too few"),
        ({"answers": {"own": 0, "foreign": 0, "neither": 0}}, "too few"),
        ({"growth_mib": {"gpu_tensors": 9}}, "gpu_tensors grew by 9"),
        ({"growth_mib": {"gpu_tensors": 0, "server_host": 70}}, "server_host grew"),
        ({"growth_mib": {"server_host": 0}}, "not measured"),
    ],
)
def test_each_defect_alone_fails_a_sound_run(change, cause):
    assert soak.failures(SOUND) == []
    (failure,) = soak.failures(SOUND | change)
    assert cause in failure


def test_the_server_has_room_for_long_prompts_and_drafts_if_asked():
    options = "--kv-cache-dtype skim --minutes 8.5 --long-chats 6 --long-tokens 6400 --drafts 3"
    args = soak.parse(options.split())
    plain, long = (dict(x.split("=") for x in soak.server_flags(a)) for a in (soak.parse([]), args))
    assert args.seconds == 510 and "--speculative-config" not in plain
    assert long["--speculative-config"] == '{"method": "ngram", "num_speculative_tokens": 3}'
    more = {name: int(long[name]) - int(plain[name]) for name in list(plain)[:4]}
    assert more["--max-model-len"] == 6400 - 4096
    assert more["--num-gpu-blocks-override"] == 6 * (6400 + 384) // 64
