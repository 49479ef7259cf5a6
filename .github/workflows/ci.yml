name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-release, make test-extras VERSION=3.11, make test-extras VERSION=3.13]
    steps:
      - uses: actions/checkout@v4
      # The last is the default. Old Gym needs 3.8, the newest JAX 3.12, and Colab has 3.13.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.8
            3.12
            3.13
            3.11
      # For the software Vulkan driver.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: ${{ matrix.command }}
