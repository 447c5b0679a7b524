"""The real vLLM engine on a machine with no GPU, through Quire's PyTorch fallback.

vLLM's own CPU platform ignores the selected backend, and needs compiled ops that its PyPI wheel
lacks. This one takes the plainest path through vLLM; worker.py supplies the ops.
"""

from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from .. import NAME, VARIABLE
from ..platforms import validated_path

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's default is most of the machine's memory, which is seldom free on a desktop.
DEFAULT_CACHE_GIB = 2


class QuireCpuPlatform(CpuPlatform):
    # For min_p and log-probabilities. Inductor would need a C++ compiler at the first such request.
    simple_compile_backend = "eager"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if getattr(selected_backend, "name", None) != NAME:
            raise ValueError(
                f"with no GPU, {VARIABLE}={NAME} serves only that backend, not {selected_backend}"
            )
        return validated_path(selected_backend, attn_selector_config)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from ..latent.prefill import QuirePrefill

        return QuirePrefill

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.model_config and vllm_config.model_config.is_mm_prefix_lm:
            # An image's tokens see each other only if one step has them all.
            vllm_config.scheduler_config.disable_chunked_mm_input = True
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.QuireCpuWorker"
        cache = vllm_config.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = (envs.VLLM_CPU_KVCACHE_SPACE or DEFAULT_CACHE_GIB) << 30

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """As on a GPU, so that both run the same pages."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)  # type: ignore[attr-defined]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled ops are for CUDA."""
