# Each target sets up its own virtual environment. It needs Python 3.11 to 3.13 and a C compiler.

SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
BIN = $(VENV)/bin
C_SOURCES = $(shell find sotjit -name '*.[ch]')

.PHONY: demo test conformance lint install clean

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest $(PYTEST_ARGS)

conformance: install
	$(BIN)/python -m conformance $(CONFORMANCE_ARGS)

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py $(C_SOURCES)
	@test -n '$(PYTHON)' || { echo 'Set PYTHON to a Python 3.11, 3.12 or 3.13.' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[lint]'
	touch $@

clean:
	rm -rf .venv .venv-* .tox build dist *.egg-info
	find sotjit -name '*.so' -delete
