PYTHON ?= python3
VENV ?= .venv
EXTRA ?= architectures
BIN := $(VENV)/bin

.PHONY: demo test test-extended lint benchmark

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

# Needs PyTorch and model downloads; see docs/contributing.md.
test-extended: $(VENV)/has-$(EXTRA)
	$(BIN)/python -m pytest $(or $(TESTS),tests/extended)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/has-extended
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A mark for each extra that is installed.
.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
