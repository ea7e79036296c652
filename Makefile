PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 3
EXTRAS = testing
GROUP = $*
$(VENV)/.test: EXTRAS = testing,sqlalchemy,django
$(VENV)/.test: GROUP = test-django

.PHONY: test test-oldest demo service traces bench soak lint format clean

test: $(VENV)/.test
	@$(BIN)/python .ci/need_emulator.py
	$(BIN)/pytest -n $(WORKERS) -m 'not long' $(ARGS)

# Django's backend does not accept the oldest client, so its extra is left out.
test-oldest:
	$(MAKE) test VENV=.venv-oldest EXTRAS=testing,fastapi,pydantic,sqlalchemy GROUP=test FLOORS=1

demo: $(VENV)/.demo
	@$(BIN)/python .ci/need_emulator.py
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

# One stamp for each dependency group of pyproject.toml. FLOORS=1 holds each of the package's
# own requirements at the lowest version that it allows.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(if $(FLOORS),$(BIN)/python .ci/floors.py >$(VENV)/floors.txt)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' --group $(GROUP) \
		$(if $(FLOORS),--constraint $(VENV)/floors.txt)
	touch $@
