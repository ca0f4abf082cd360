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
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: .ci/run

  oldest:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: ./run test --collect-only -qq
      - run: .venv/bin/pip install torch==2.11.0 --index-url https://download.pytorch.org/whl/cpu
      - run: .venv/bin/pip install triton==3.6.0
      - run: scripts/oldest -n 2 --dist worksteal -m "not thorough"
