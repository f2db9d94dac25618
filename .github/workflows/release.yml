name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    # An older system and CUDA 12, so that the wheels serve more machines, drivers and GPUs.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: conda create --yes --prefix "$RUNNER_TEMP/cuda" --override-channels --channel conda-forge cuda-nvcc-impl=12.9
      - run: CUDA_HOME="$RUNNER_TEMP/cuda" python -m custom_ops.builder.wheels
      - name: Check each wheel in a fresh environment
        run: |
          for wheel in dist/*.whl; do
            python -m venv --clear "$RUNNER_TEMP/fresh"
            "$RUNNER_TEMP/fresh/bin/pip" install "$wheel"
            "$RUNNER_TEMP/fresh/bin/python" -P -m tf_fusedopt check
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  publish:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --draft --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
