name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch, vLLM and two CUDA toolkits
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
