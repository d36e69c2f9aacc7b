PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

# Bytecode is written on first import, not on installing: most modules are never imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(READY)
	$(BIN)/python examples/segment_mri.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
