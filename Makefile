# Each target sets up its own virtual environment on first use.
PYTHON ?= python3
VERSIONS ?= newest
VENV ?= .venv-$(VERSIONS)
JOBS ?= 2

PINS_oldest = tensorflow==2.16.2 keras==3.4.1
PINS_middle = tensorflow==2.19.1 keras==3.10.0
PINS_newest = tensorflow==2.22.0 keras==3.16.0

.PHONY: demo test test-core test-all lint benchmark conformance

demo: $(VENV)/ready
	$(VENV)/bin/python examples/digits_cnn.py

test: $(VENV)/ready
	$(VENV)/bin/python -m pytest -q -n $(JOBS) $(ARGS)

test-core: $(VENV)/ready
	$(VENV)/bin/python -m pytest -q -n $(JOBS) -m core $(ARGS)

test-all:
	for versions in oldest middle newest; do $(MAKE) test VERSIONS=$$versions || exit 1; done

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/ready
	$(VENV)/bin/pip install -q $(PINS_$(VERSIONS)) -e ".[pretrained]" || echo "Going on without the pretrained model."
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

conformance: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks.conformance $(ARGS)

$(VENV)/ready: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q $(PINS_$(VERSIONS)) -e ".[test,lint,benchmark]"
	touch $@
