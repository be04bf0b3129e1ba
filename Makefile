PYTHON ?= python3
DATA_DIR ?= .data
PORT ?= 3000
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup
CLIENTS := .clients/0.22.5/.installed .clients/0.20.7/.installed
KUBERNETES := .kubernetes/bin/kube-apiserver
PEER := .peer/.installed

# The tests' packages are compiled as they are first imported, which most of their modules never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-main test-hosts lint bench chaos clients packages kubernetes

run: .venv/.installed
	@$(BIN)/dstackd up --data-dir $(DATA_DIR) --port $(PORT) examples/hello.dstack.yml

test: $(BIN)/python
	$(MAKE) --no-print-directory --jobs 5 packages clients kubernetes .venv/.compiled
	$(MAKE) --no-print-directory --jobs 3 --keep-going --output-sync test-main test-hosts lint

# It takes the CPU that the hosts' tests leave while they wait, and yields to their short time limits.
# Status 5: ARGS selected none of that run's tests.
test-main:
	nice -n 5 $(PYTEST) --ignore tests/hosts $(ARGS) || [ $$? = 5 ]

# The hosts' tests make networks of their own, and the packaging tests need the real one.
test-hosts:
	scripts/in-namespace $(PYTEST) -o testpaths=tests/hosts -o cache_dir=.pytest_cache/hosts $(ARGS) || [ $$? = 5 ]

# Beside the tests, mypy takes the CPU that they leave.
lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	nice -n 19 $(BIN)/mypy
	$(BIN)/lint-imports
	DSTACKD_DATA_DIR=.venv/scratch $(BIN)/python manage.py makemigrations --check --dry-run

bench: $(BIN)/python
	$(MAKE) --no-print-directory --jobs 4 packages kubernetes .venv/.installed-dev $(PEER)
	scripts/in-namespace $(BIN)/python -m tests.bench $(ARGS)

chaos: packages .venv/.installed-dev
	scripts/in-namespace $(BIN)/python -m tests.chaos $(ARGS)

clients: $(CLIENTS)

kubernetes: $(KUBERNETES)

$(KUBERNETES): scripts/install-kubernetes
	scripts/install-kubernetes .kubernetes

packages:
	@scripts/require-packages tests

$(BIN)/python:
	@PYTHON=$(PYTHON) scripts/require-packages server
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed

# Or each of pytest's processes would compile the same modules at the same time. The tests report any failure.
.venv/.compiled: .venv/.installed-dev
	-$(BIN)/pytest --collect-only -q >/dev/null
	@touch $@

.clients/%/.installed: | $(BIN)/python
	$(PYTHON) -m venv --without-pip .clients/$*
	$(BIN)/python -m pip --python .clients/$*/bin/python install --quiet --no-compile 'dstack==$*'
	@touch $@

# dstack's own server, which only the benchmarks run.
$(PEER): | $(BIN)/python
	$(PYTHON) -m venv --without-pip .peer
	$(BIN)/python -m pip --python .peer/bin/python install --quiet 'dstack[server]==0.22.5' 'sentry-sdk<3'
	@touch $@
