PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 3
EXTRAS = testing
GROUP = $*
$(VENV)/.test: EXTRAS = testing,sqlalchemy,django
$(VENV)/.test: GROUP = test-django

.PHONY: test demo service traces bench soak lint format clean

test: $(VENV)/.test
	$(BIN)/pytest -n $(WORKERS) -m 'not long' $(ARGS)

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

service: $(VENV)/.service
	$(BIN)/python -m examples.service

traces: $(VENV)/.demo
	$(BIN)/python examples/traces.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	$(BIN)/pytest -n 2 -m long
	$(BIN)/python -m tests.chaos $(ARGS)
	$(BIN)/python -m tests.chaos $(or $(ARGS),20000) settle
	$(BIN)/python -m tests.simulation
	$(BIN)/python -m tests.rivals
	$(BIN)/python -m tests.crashes
	$(BIN)/python -m tests.payments
	$(BIN)/python -m tests.sweep

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.test
	$(BIN)/ruff check --fix --exit-zero
	$(BIN)/ruff format

clean:
	rm -rf .venv* .tools build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'

# One stamp for each dependency group of pyproject.toml. PIN adds a requirement.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' --group $(GROUP) $(PIN)
	touch $@
