# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
INSTALL ?= $(VENV)/bin/python -m pip install

BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard fnpar/kernels/native/*)

.PHONY: demo test test-all docs lint install kernels clean

# Train on the handwritten digits. A finished run would only be resumed, so start afresh.
demo: install
	rm -rf runs/demo
	$(BIN)/fnpar train digits --out runs/demo

# The tests that need no optimized machine code run apart, so that they can compile more quickly.
# A third worker uses the cores while another waits for the processes that it has started.
PYTEST := $(BIN)/python -m pytest -n 3 --dist worksteal
SELECT ?= not slow

test: install
ifdef ARGS
	$(PYTEST) -m "$(SELECT)" $(ARGS)
else
	$(PYTEST) -m "($(SELECT)) and machine_code"
	$(PYTEST) -m "($(SELECT)) and not machine_code"
endif

# With the sweeps over faults, layouts and ways to install.
test-all: SELECT = slow or not slow
test-all: test

# The manual as a site, in build/site. A broken link fails it.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

lint: install
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# An editable installation, repeated when the native sources or the dependencies change.
install: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fnpar needs Python 3.11 or later, not " + sys.version.split()[0] + "; name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# Build the libraries into build/lib with $(PYTHON)'s jaxlib, without installing or downloading.
kernels:
	cmake -S . -B build/cmake -DCMAKE_BUILD_TYPE=Release -DFNPAR_DESTINATION=lib \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build build/cmake --parallel 2
	cmake --install build/cmake --prefix build

clean:
	rm -rf build dist runs/demo
