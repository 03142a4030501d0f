# Each target sets up its own virtual environment. It needs Python 3.11 to 3.13 and a C compiler.

SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
WHEEL_PYTHONS ?= 3.11 3.12 3.13
WINE_PYTHON = 3.12
WINE_TAG = cp$(subst .,,$(WINE_PYTHON))
WINE_TESTS = tests/host tests/guards tests/interpreter
UNPACK = import sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
	wheel.extractall(members=[x for x in wheel.namelist() if x.endswith(".pyd")])
BIN = $(VENV)/bin
C_SOURCES = $(shell find sotjit -name '*.[ch]')

.PHONY: demo test test-arm test-windows conformance lint wheels install clean

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-arm: install .venv-wheels/.installed .venv-arm/venv/bin/python
	tools/test-arm .venv-wheels .venv-arm $(PYTEST_ARGS)
	$(BIN)/python -m pytest tests/exporting/test_arm.py

.venv-arm/venv/bin/python: tools/arm-root
	tools/arm-root .venv-arm

# The tests import the checkout, so the wheel's extensions are unpacked into it.
test-windows: .venv-windows/.installed
	rm -f dist/windows/*-$(WINE_TAG)-*.whl
	tools/build-windows-wheel .venv-wheels .venv-windows/python
	.venv-wheels/bin/python -c '$(UNPACK)' dist/windows/*-$(WINE_TAG)-*.whl
	tools/wine-python -m pip install --quiet --no-index --no-deps --no-compile --force-reinstall \
		--no-warn-script-location dist/windows/*-$(WINE_TAG)-*.whl
	tools/wine-python -m pytest $(or $(PYTEST_ARGS),$(WINE_TESTS))

.venv-windows/.installed: .venv-wheels/.installed pyproject.toml tools/set-up-wine
	tools/windows-python $(WINE_PYTHON) $(@D)/python
	tools/set-up-wine .venv-wheels $(WINE_PYTHON)
	touch $@

conformance: install
	$(BIN)/python -m conformance $(CONFORMANCE_ARGS)

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheels: .venv-wheels/.installed
	tools/build-wheels .venv-wheels $(WHEEL_PYTHONS)

.venv-wheels/.installed: tools/wheels.txt
	$(or $(PYTHON),python3) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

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
	find sotjit \( -name '*.so' -o -name '*.pyd' \) -delete
