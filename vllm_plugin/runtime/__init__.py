"""Devices, kernel launches and the PyTorch fallback."""
