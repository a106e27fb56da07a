VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

.PHONY: demo test test-gpu lint

demo: $(INSTALLED)
	$(BIN)/tma-transpose demo

# The tests that need a GPU are skipped where there is none.
test: $(INSTALLED)
	$(BIN)/pytest -n auto -m "not profiler"

# Everything, and it fails where there is no GPU.
test-gpu: $(INSTALLED)
	$(BIN)/pytest -n auto --require-gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	scripts/make_venv.sh $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
