PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint generated

demo: $(VENV)/installed
	$(VENV)/bin/rmdl_tools demo

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The CASA XML and the manual's tables, after a change to the options or the products.
generated: $(VENV)/installed
	$(VENV)/bin/python docs/generate.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
