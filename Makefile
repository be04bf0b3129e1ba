PYTHON ?= python3
DATA_DIR ?= .data
PORT ?= 3000
BIN := .venv/bin
CLIENTS := .clients/0.22.5/.installed .clients/0.20.7/.installed

.PHONY: run test lint bench chaos clients packages

run: .venv/.installed
	@$(BIN)/dstackd up --data-dir $(DATA_DIR) --port $(PORT) examples/hello.dstack.yml

# The hosts' tests make networks of their own, and the packaging tests need the real one.
# Status 5: ARGS selected none of that run's tests.
test: $(BIN)/python
	$(MAKE) --no-print-directory --jobs 4 packages clients lint
	$(BIN)/pytest -n 3 --dist loadgroup --ignore tests/hosts $(ARGS) || [ $$? = 5 ]
	scripts/in-namespace $(BIN)/pytest -n 3 --dist loadgroup -o testpaths=tests/hosts $(ARGS) || [ $$? = 5 ]

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	DSTACKD_DATA_DIR=.venv/scratch $(BIN)/python manage.py makemigrations --check --dry-run

bench: packages .venv/.installed-dev
	scripts/in-namespace $(BIN)/python -m tests.bench $(ARGS)

chaos: packages .venv/.installed-dev
	scripts/in-namespace $(BIN)/python -m tests.chaos $(ARGS)

clients: $(CLIENTS)

packages:
	@scripts/require-packages tests

$(BIN)/python:
	@PYTHON=$(PYTHON) scripts/require-packages server
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed

.clients/%/.installed: | $(BIN)/python
	$(PYTHON) -m venv .clients/$*
	.clients/$*/bin/python -m pip install --quiet 'dstack==$*'
	@touch $@
