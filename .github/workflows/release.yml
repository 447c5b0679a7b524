name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    # A wheel runs only on a glibc as new as the one that it was built on.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 300
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"] # Those of vLLM. The module is not abi3.
    steps:
      - uses: actions/checkout@v4
      - run: make wheel PYTHON=python${{ matrix.python }}
      - name: Check that the tag is the wheel's version
        if: github.ref_type == 'tag'
        run: ls dist/vllm_quire-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
