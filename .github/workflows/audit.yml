name: Audit

on: [push, pull_request]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make verify
      - name: Audit, and check that no evidence was removed or changed
        env:
          BEFORE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          if [ -z "${BEFORE//0/}" ]; then  # a new branch has nothing before it
            .venv/bin/kernelproof verify . --strict --history
          else
            git fetch --quiet --depth=1 origin "$BEFORE"
            .venv/bin/kernelproof verify . --strict --since "$BEFORE"
          fi
        shell: bash

  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      - run: make lint
