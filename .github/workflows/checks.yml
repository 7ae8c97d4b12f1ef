name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 50
    steps:
      - uses: actions/checkout@v4
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@latest
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: .ci/run
        env: &cpu-torch
          FEWBITS_TORCH_INDEX: https://download.pytorch.org/whl/cpu
      - run: .ci/run -s compilers
        env: *cpu-torch
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site

  # These compile the kernels again or download other builds of torch, so .ci/run leaves them out.
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        session: [install, ends, transformers]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.13
            3.12
      - run: pip install nox uv
      - run: nox -s ${{ matrix.session }} --error-on-missing-interpreters
        env: *cpu-torch

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel==4.3.5 kernels --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist

  gpu:
    # A pull request could run anyone's code on the runner's owner's machine.
    if: github.event_name != 'pull_request' && vars.GPU_RUNNERS == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install nox
      - run: nox -s gpu
      - if: always()
        run: cat build/gpu/results.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-results
          path: build/gpu
