# Builds a native library, checks what it exports, sweeps it, and keeps the results. Copy it, and change the paths.
name: parity

on: [push, pull_request]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install ".[report]" pytest-xdist
      - name: Build and export
        run: |
          cmake -S examples/cpp -B build/cpp
          cmake --build build/cpp --parallel
          build/cpp/export_fixtures build/fixtures
      - name: Check
        run: pytest --parity=build/fixtures build/fixtures -n auto --junitxml=results/junit.xml --parity-html=results/report.html
      - name: Sweep
        run: parity sweep --kind decoder_layer --save results/failures -- build/cpp/subject
      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: parity
          path: results
