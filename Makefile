# Every target sets up what it needs, in .venv.
PYTHON ?= python3
CPU_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := $(CURDIR)/.venv/bin
INSTALL ?= $(BIN)/pip install

.PHONY: demo test lint cpp fixtures picture tools

demo: .venv/package
	$(BIN)/parity check fixtures
	$(BIN)/parity audit fixtures

test: .venv/development tools
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

cpp: .venv/package
	cmake -S examples/cpp -B build/cpp -DPARITY=$(BIN)/parity -Dtorch_parity_DIR=$(CURDIR)/harness/torch_parity/cmake
	cmake --build build/cpp --parallel 2

fixtures: cpp
	rm -rf fixtures
	build/cpp/export_fixtures fixtures

# The README's failure and its picture. This downloads GPT-2.
picture: .venv/development tools
	$(BIN)/python examples/gpt2/export.py build/gpt2 --wrong-gelu 7
	$(BIN)/parity check build/gpt2 --html build/report.html || test $$? = 1
	$(BIN)/python docs/screenshot.py build/report.html docs/report.png

.venv/package: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	@# On Linux, PyPI's torch brings several GB of CUDA. Take the CPU build, if its index answers.
	@[ "$$(uname)" != Linux ] || PIP_RETRIES=0 UV_HTTP_RETRIES=0 $(INSTALL) --quiet --no-deps --index-url $(CPU_INDEX) \
	  --constraint requirements-dev.txt torch 2>/dev/null || echo "$(CPU_INDEX) gave no torch; using the usual index."
	$(INSTALL) --quiet --constraint requirements-dev.txt --editable .
	$(BIN)/python -m compileall -q harness
	touch $@

.venv/development: .venv/package
	$(INSTALL) --quiet --requirement requirements-dev.txt
	touch $@

# The tests build C++, and open the report in a browser.
tools:
	@missing=; \
	command -v c++ >/dev/null || missing="$$missing g++"; \
	command -v cmake >/dev/null || missing="$$missing cmake"; \
	command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null \
	  || missing="$$missing chromium"; \
	if [ -z "$$missing" ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $$missing >/dev/null; \
	else echo "The tests need:$$missing. Install with your package manager, and run make test again."; exit 1; fi
