# Builds a native library, checks what it exports, sweeps it, and keeps the results. Copy it to .github/workflows, add
# torch-parity as a submodule in third_party/torch-parity, and put in the names of your own two programs.
name: parity

on: [push, pull_request]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install ./third_party/torch-parity
      - name: Build and export
        run: |
          cmake -S . -B build
          cmake --build build --parallel
          build/export_fixtures build/fixtures
      - name: Check
        run: parity check build/fixtures --junit results/junit.xml --html results/report.html
      - name: Sweep
        run: parity sweep --kind decoder_layer --save results/failures -- build/subject
      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: parity
          path: results
