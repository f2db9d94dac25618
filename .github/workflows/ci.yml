name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # For nvcc. The tests bring a software GPU.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 90
    env:
      TF_FUSEDOPT_CACHE: /var/cache/tf_fusedopt
    steps:
      - run: apt-get update && apt-get install --yes git patch python3-dev python3-venv
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: /var/cache/tf_fusedopt
          key: objects-${{ hashFiles('custom_ops/**', 'tests/softgpu/**', 'tf_fusedopt/_commands/*horovod*') }}
          restore-keys: objects-
      - run: .ci/run
