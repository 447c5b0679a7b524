"""Turns kernel configs into the module `vllm_plugin._C`. Imports no torch."""
