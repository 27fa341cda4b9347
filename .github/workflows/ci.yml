name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # The tasks install Debian 12's packages, and compare the committed objects with what RUST in
      # xtask/src/shell.rs builds.
      image: rust:1.95.0-bookworm
      # The tests load eBPF programs, make cgroups at the root and start containers.
      options: --privileged --pid=host --cgroupns=host
      # podman's overlays cannot lie on Docker's.
      volumes:
        - /var/lib/containers
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # Debian 12's is too old for the tools in tests/page.
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - run: rustup component add clippy rustfmt rust-src
      - run: .ci/run
