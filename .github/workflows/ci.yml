name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    name: Lint and test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch's CUDA libraries and for Granite
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Keep Granite between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: granite-3.1-1b-a400m-instruct
      - run: .ci/run

  # These frameworks need another Python or torch than the tests do.
  hosts:
    name: Compare with ${{ matrix.host }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        host: [megatron, torchtitan]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: launch/host.sh ${{ matrix.host }}
