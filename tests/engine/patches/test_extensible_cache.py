"""Page limits follow what vLLM's extensible cache commits."""

from types import SimpleNamespace

import torch


def limits_after_commits(*commits):
    from vllm_plugin.engine.patches import extensible_cache

    cache = SimpleNamespace(capacity_blocks=10, num_committed_blocks=1)
    cache.commit = lambda blocks, shrink: setattr(cache, "num_committed_blocks", blocks)
    layers = [
        SimpleNamespace(impl=SimpleNamespace(paged=True), kv_cache=torch.empty(pages, 1))
        for pages in (10, 40)
    ]
    with torch.inference_mode():
        extensible_cache.apply(cache, layers)
    captured = [layer.impl.page_limit for layer in layers]
    seen = [torch.cat(captured).tolist()]
    for blocks in commits:
        cache.commit(blocks, shrink=True)
        seen.append(torch.cat(captured).tolist())
    return seen


def test_page_limits_follow_commits_in_place_and_count_split_pages(on_cpu):
    assert on_cpu(limits_after_commits, 7, 1, 5) == [[1, 4], [7, 28], [1, 4], [5, 20]]
