name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" tf_fusedopt/_version.py
      - name: Point the README's relative links at this commit, as PyPI cannot follow them
        run: |
          home="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          sed -Ei "s|(!\[[^]]*\]\()([^):]+\))|\1$home/raw/$GITHUB_SHA/\2|g" README.md
          sed -Ei "s|\]\(([^):#][^):]*\))|]($home/blob/$GITHUB_SHA/\1|g" README.md
      # It also runs auditwheel and twine, and holds the wheel to PyPI's size.
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  check:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        include:
          - { tensorflow: "2.20", python: "3.13" }
          - { tensorflow: "2.21", python: "3.12" }
          - { tensorflow: "2.22", python: "3.11" }
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: pip install 'tensorflow==${{ matrix.tensorflow }}.*' ./*.whl
      - run: python -P -m tf_fusedopt check

  github:
    if: github.ref_type == 'tag'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --draft --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}

  # Trusted publishing, which needs no token. docs/installing.md says how to switch it on.
  pypi:
    if: github.ref_type == 'tag' && vars.PUBLISH_TO_PYPI == 'true'
    needs: check
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
