name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: debian:12
      # The tests of several ranks need their orphans reaped, and more shared memory than 64 MB.
      options: --init --shm-size 1g
    steps:
      - name: Install git and make
        run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git make
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
