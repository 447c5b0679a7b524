"""Latent attention (MLA), dense and sparse, on vLLM's common classes for it."""
