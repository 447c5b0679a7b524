"""Specs, cache formats, argument checks and errors."""
