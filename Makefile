# Each target sets up all it needs, given Python 3.11 or later, Rust and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WHEEL := $$(ls target/wheel/*.whl)
SOURCES := pyproject.toml Cargo.toml Cargo.lock \
	$(shell find rust python -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.html' -o -name Cargo.toml)

.PHONY: demo test test-torch test-lowest lint bench

demo: $(VENV)/.built
	$(BIN)/python examples/transformer.py

test: $(VENV)/.built $(VENV)/.extra-test
	cargo test --locked --workspace --exclude tensorlogic-bindings
	$(BIN)/pytest $(ARGS)

test-torch: $(VENV)/.built $(VENV)/.extra-test-torch
	$(BIN)/pytest -m torch $(ARGS)

# It holds the dependencies to their lowest versions, so give it a VENV of its own. It leaves out
# slow tests that only the native module decides.
test-lowest: target/wheel/.built | $(BIN)/python
	$(BIN)/python .ci/floors.py > $(VENV)/floors.txt
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps "$(WHEEL)"
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/floors.txt "$(WHEEL)[test-torch]"
	$(BIN)/pytest -k "not (fuzz_planning or searches or optimality or layouts or stubs)" $(ARGS)

# The types of the PyTorch modules need PyTorch.
lint: $(VENV)/.built $(VENV)/.extra-test-torch $(VENV)/.extra-lint
	$(BIN)/ruff check .
	PYO3_PYTHON=$(abspath $(BIN))/python cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check .
	cargo fmt --all --check
	$(BIN)/mypy --strict python/tensorlogic
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.built $(VENV)/.extra-bench
	$(BIN)/pytest benches --benchmark-quiet $(if $(DATA),--data="$(DATA)") $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One wheel serves every environment. It is installed as a user would, so the tests see what ships.
target/wheel/.built: $(SOURCES) | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $(@D) .
	touch $@

$(VENV)/.built: target/wheel/.built | $(BIN)/python
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps "$(WHEEL)"
	$(BIN)/python -m pip install --quiet "$(WHEEL)"
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(BIN)/python -m pip install --quiet "$(WHEEL)[$*]"
	touch $@
