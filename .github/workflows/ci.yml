name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - run: make test-install test-ascend

  torch-versions:
    strategy:
      matrix:
        torch: ["2.10", "2.13"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq openmpi-bin libopenmpi-dev
      - run: make test-torch-${{ matrix.torch }} CONDA=conda

  # These have no CUDA kernels: the build adds those only where it finds nvcc.
  wheels:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - run: pipx run build --sdist --outdir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.os }}
          path: wheelhouse
