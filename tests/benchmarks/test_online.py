"""What is asked of `vllm bench serve`. No server is started."""

import online
from loads import CONTESTS


def test_a_load_has_the_sizes_that_it_has_offline():
    assert set(online.bench_flags(CONTESTS["documents"].load)) >= {
        "--prefix-repetition-prefix-len=16384",
        "--prefix-repetition-suffix-len=100",
        "--prefix-repetition-output-len=256",
        "--prefix-repetition-num-prefixes=4",
        "--num-prompts=64",
    }
