# Binaries and wheels. A tag gathers them in a draft release; nothing is published by itself.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest runners, since a binary needs a glibc as new as its builder's.
          - { runner: ubuntu-22.04, target: x86_64-linux }
          - { runner: ubuntu-22.04-arm, target: aarch64-linux }
          - { runner: macos-15, target: aarch64-macos }
          - { runner: windows-2022, target: x86_64-windows }
    defaults:
      run:
        shell: bash
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: python -m pip install "maturin>=1.17,<2"
      - run: python scripts/build/build_release.py ${{ matrix.target }} dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/

  image:
    name: The Docker image
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag kvern .
      - run: docker run --rm --volume "$PWD/testdata:/testdata:ro" kvern run -m /testdata/tiny-llama/hf -p Hello -n 8

  draft:
    name: A draft release
    if: github.ref_type == 'tag'
    needs: [build, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: sha256sum -- * | tee ../SHA256SUMS
        working-directory: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* SHA256SUMS --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
