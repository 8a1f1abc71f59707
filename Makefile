PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# For torch's smaller CPU build: make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=

.PHONY: install demo test

install: $(VENV)/.installed

demo: install
	$(BIN)/maxpoolbert train --output_dir demo_model --overwrite_output_dir
	$(BIN)/python -I examples/classify.py demo_model

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto --dist worksteal

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(BIN)/pip install torch --index-url $(TORCH_INDEX))
	$(BIN)/pip install --quiet --editable ".[cluster,dev,export]"
	touch $@
