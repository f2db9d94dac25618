name: All tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-all:
    runs-on: ubuntu-24.04
    # For nvcc. The tests bring a software GPU.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 360
    steps:
      - run: apt-get update && apt-get install --yes git patch python3-dev python3-venv
      - uses: actions/checkout@v4
      # With no cache, so that it also shows that everything builds from nothing.
      - run: make test-all PYTHON=/usr/bin/python3
