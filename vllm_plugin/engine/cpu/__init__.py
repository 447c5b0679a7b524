"""The vLLM engine on a machine with no GPU."""
