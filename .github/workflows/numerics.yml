name: numerics

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: write # for the history branch
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.1.2", "2.7.1", "2.13.0", "2.14.1"]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install torch
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          pip install "torch==$TORCH" --index-url https://download.pytorch.org/whl/cpu
          pip install "numpy<2"
      - id: reprodb
        uses: ./
        with:
          name: torch ${{ matrix.torch }}
          working-directory: examples/guarded
          comment: false
          history: ${{ github.event_name == 'push' }}
      - name: Keep the records
        if: ${{ !cancelled() && steps.reprodb.outputs.records }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: reprodb-${{ matrix.torch }}
          path: ${{ steps.reprodb.outputs.records }}
          overwrite: true

  report:
    name: Combine the verdicts
    needs: check
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: write # for the comment
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: reprodb-*
          path: ${{ runner.temp }}/reports
      - uses: ./
        with:
          combine: ${{ runner.temp }}/reports
