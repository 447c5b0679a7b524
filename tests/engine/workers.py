"""Classes that tests name to vLLM, which imports them in its worker process."""

import os
from pathlib import Path
from unittest import mock

from vllm.v1.worker import gpu_worker

from vllm_plugin.engine.metadata import QuireMetadataBuilder


class Neighbour(gpu_worker.Worker):
    """A GPU worker that can start beside others, with its extensible cache on.

    vLLM sizes that cache from the whole GPU's free memory, which neighbours change meanwhile, and
    turns it off if given a size. So the two measurements are replaced: it reserves 2 GiB, and
    commits TEST_CACHE_BLOCKS blocks, or else half.
    """

    def determine_available_memory(self):
        with mock.patch.object(self.cache_config, "kv_cache_memory_bytes", 2 << 30):
            return super().determine_available_memory()

    def compile_or_warm_up_model(self):
        def blocks(cache, *args, **kwargs):
            return int(os.environ.get("TEST_CACHE_BLOCKS", cache.capacity_blocks // 2))

        with mock.patch.object(gpu_worker, "measure_kv_cache_blocks", blocks):
            return super().compile_or_warm_up_model()


class Saboteur:
    """A worker extension. Once the file TEST_BAD_ID exists, decode steps get the id it holds."""

    def init_worker_extension(self):
        build, order = QuireMetadataBuilder.build, Path(os.environ["TEST_BAD_ID"])

        def spoil(builder, common_prefix_len, common_attn_metadata, *args, **kwargs):
            if common_attn_metadata.max_query_len == 1 and order.exists():
                common_attn_metadata.block_table_tensor[0, :1].fill_(int(order.read_text()))
            return build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)

        QuireMetadataBuilder.build = spoil
