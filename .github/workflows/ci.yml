name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # .ci/run installs Debian's packages as root, and Ubuntu's chromium is a snap. The image has Go, git, make and gcc.
    container:
      image: golang:1.26-bookworm
      # Tests kill processes, whose orphans need an init to reap them. PyTorch's processes share /dev/shm.
      options: --init --shm-size 2g
    steps:
      - uses: actions/checkout@v5
        with:
          # The version comes from the tags and the number of commits.
          fetch-depth: 0
          persist-credentials: false
      - name: Let root use the runner's checkout, and clone it
        run: git config --system --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: .ci/run
