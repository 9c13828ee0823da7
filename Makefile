PYTHON ?= python3
VENV ?= .venv
# A package index to take torch from, such as PyTorch's own for CPU-only builds.
TORCH_INDEX ?=

.PHONY: demo grid-demo test lint generated

demo: $(VENV)/installed
	$(VENV)/bin/rmdl_tools demo

grid-demo: $(VENV)/installed
	$(VENV)/bin/rmdl_tools grid-demo

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The CASA XML and the manual's tables, after a change to the options or the products.
generated: $(VENV)/installed
	$(VENV)/bin/python docs/generate.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --index-url $(TORCH_INDEX) torch)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
