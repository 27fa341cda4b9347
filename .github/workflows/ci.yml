name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Scheduled and manual runs use --thorough.
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    env:
      THOROUGH: ${{ github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' }}
    container:
      # The tasks install Debian 12's packages, and rebuild the committed objects to compare them.
      # The compiler must therefore be the version that RUST in xtask/src/shell.rs names.
      image: rust:1.95.0-bookworm
      # The tests load eBPF programs, make cgroups at the root and start containers.
      options: --privileged --pid=host --cgroupns=host
      # podman's overlay file systems cannot be mounted on top of Docker's.
      volumes:
        - /var/lib/containers
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # Debian 12's Node is too old for the tools in tests/page.
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - run: rustup component add clippy rustfmt rust-src
      - if: env.THOROUGH != 'true'
        run: .ci/run
        timeout-minutes: 60
      - if: env.THOROUGH == 'true'
        run: .ci/run --thorough
