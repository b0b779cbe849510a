PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-full test-hook lint up down clean-stack bench soak lock

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[all]' --group dev
	$(BIN)/python -m compileall -q histvault
	touch $@

demo: $(READY)
	$(BIN)/python -m dev.demo $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Three workers, each with servers of its own, since much of the time goes on waiting.
test: lint
	$(BIN)/pytest --numprocesses=3 --dist=loadfile $(ARGS)

test-full: $(READY)
	$(BIN)/pytest -o addopts= --timeout=900 tests/hook tests/full $(ARGS)

test-hook: $(READY)
	$(BIN)/pytest -o addopts= --timeout=900 tests/hook $(ARGS)

up down: $(READY)
	$(BIN)/python -m dev.stack $@

clean-stack: $(READY)
	$(BIN)/python -m dev.stack clean

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY)
	$(BIN)/python -m dev.soak $(ARGS)

lock: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra all --group dev pyproject.toml --output-file constraints.txt
