"""The benchmarks. docs/performance.md has the commands and the method."""
