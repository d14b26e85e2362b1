name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pipx run cibuildwheel --output-dir wheels
        env:
          # One wheel serves every later Python. cibuildwheel fails where the module was not built.
          CIBW_BUILD: cp311-manylinux* cp311-macosx*
          CIBW_BEFORE_ALL_LINUX: yum install -y zlib-devel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheels/*.whl
