name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: conda create --yes --prefix "$RUNNER_TEMP/tools" --override-channels --channel conda-forge python=3.11 pip cuda-nvcc-impl=12.9
      # An older system and CUDA 12, so that the wheels serve more machines, drivers and GPUs.
      - name: Build on Ubuntu 22.04
        run: |
          docker run --rm --interactive --env CUDA_HOME="$RUNNER_TEMP/tools" \
            --volume "$RUNNER_TEMP/tools:$RUNNER_TEMP/tools" --volume "$PWD:/src" --workdir /src \
            ubuntu:22.04 bash -e <<'END'
          apt-get update
          apt-get install --yes ca-certificates g++ < /dev/null
          "$CUDA_HOME/bin/python" -m custom_ops.builder.wheels < /dev/null
          END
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
