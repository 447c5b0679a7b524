# vLLM's server with Quire selected. It installs a wheel from dist/; see docs/install.md.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}
RUN --mount=type=bind,source=dist,target=/wheels \
    uv pip install --system --no-deps --no-index --find-links /wheels vllm-quire \
    && python3 -c "import vllm_plugin._C"
ENV VLLM_ATTENTION_BACKEND=QUIRE
