"""The kernel benchmark. docs/performance.md has the commands and the method."""
