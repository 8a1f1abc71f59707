PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# For torch's smaller CPU build: make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
# uv does not read pip's settings. To use those: make demo INSTALL=".venv/bin/pip install"
INSTALL ?= $(BIN)/uv pip install --python $(BIN)/python

# As pip does, trust the system's certificates, and allow for torch's large wheels.
export UV_SYSTEM_CERTS ?= true
export UV_HTTP_TIMEOUT ?= 300
# uv compiles nothing, so Python must keep the bytecode of the few modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint pytest matrix

install: $(VENV)/.installed

demo: install
	$(BIN)/maxpoolbert train --output_dir demo_model --overwrite_output_dir
	$(BIN)/python -I examples/classify.py demo_model

# mypy uses one core, so pytest runs beside it.
test: install
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest -n auto --dist worksteal

matrix: install
	$(BIN)/pytest --verbose --capture=no tests/matrix.py

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "uv>=0.14"
	$(if $(TORCH_INDEX),$(INSTALL) torch --index-url $(TORCH_INDEX))
	$(INSTALL) --quiet --editable ".[cluster,dev,export]"
	touch $@
