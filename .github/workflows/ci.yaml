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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: make test
      - run: make demo
      - run: make test-old-faults
      # The only builds from the Dockerfile's default base images.
      - run: make image
      - run: make image IMAGE_FLAGS='--platform linux/arm64'

  lint:
    runs-on: ubuntu-24.04 # comes with shellcheck
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2
      - run: make lint
      - run: make vuln VULN_REQUIRED=1

  # GitHub's hosted runners have cgroup v2 alone, and the test cluster needs
  # cgroup v1. This job needs a runner of your own: Debian 12 booted with cgroup
  # v1 or hybrid, running as root, with micromamba. Until one is registered with
  # the label below, the job waits and then fails; it never passes unrun.
  e2e:
    # Never run a pull request's code as root on that machine.
    if: github.event_name == 'push'
    runs-on: [self-hosted, linux, cgroup-v1]
    concurrency: e2e
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a test upgrades from the last release, which it builds from its commit
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - run: test/e2e/cluster.sh install
      - run: make compiler ARCH=arm64 || make install-compiler ARCH=arm64
      - run: make test-deploy test-release
      - run: make e2e
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cluster-logs
          path: /var/tmp/gpuwitness-e2e*/log/*.log

  # The guest is put together from the machine's own Debian packages, and GitHub's
  # hosted runners have Ubuntu. So this uses the runner of the job above.
  vm:
    if: github.event_name == 'push'
    runs-on: [self-hosted, linux, cgroup-v1]
    concurrency: vm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - run: test/vm/install.sh
      - run: make test-vm
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: guest-logs
          path: /var/tmp/gpuwitness-vm/log/*.log
