# Each target sets up all it needs, given Python 3.11 or later, Rust and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
WHEEL := $$(ls target/wheel/*.whl)
SOURCES := pyproject.toml Cargo.toml Cargo.lock \
	$(shell find rust python -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.html' -o -name '*.toml')

.PHONY: demo test test-slow test-torch test-vllm test-lowest lint bench

demo: $(VENV)/.built
	$(BIN)/python examples/transformer.py

test: $(VENV)/.built $(VENV)/.extra-test
	cargo test --locked --workspace --exclude tensorlogic-bindings
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) -m slow $(ARGS)

test-torch: $(VENV)/.built $(VENV)/.extra-test-torch
	$(PYTEST) -m "torch and not vllm" $(ARGS)

# vLLM runs in an environment of its own, which borrows PyTorch and Transformers from VENV.
test-vllm: $(VENV)/.built $(VENV)/.extra-test-torch $(VENV)/vllm/.built
	ORACLE_PYTHON=$(abspath $(VENV))/vllm/bin/python $(BIN)/pytest -m vllm $(ARGS)

# It holds the dependencies to their lowest versions, so give it a VENV of its own. It leaves out
# slow tests that only the native module decides.
test-lowest: target/wheel/.built | $(BIN)/python
	$(BIN)/python .ci/floors.py > $(VENV)/floors.txt
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps "$(WHEEL)"
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/floors.txt "$(WHEEL)[test-torch]"
	$(PYTEST) -k "not (fuzz_planning or searches or optimality or layouts or stubs)" $(ARGS)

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

$(VENV)/vllm/.built: tests/vllm-requirements.txt | $(VENV)/.extra-test-torch
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c "import site; print(*site.getsitepackages(), sep='\n')" \
		> "$$($(@D)/bin/python -c "import site; print(site.getsitepackages()[0])")/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps vllm==0.36.0 compressed-tensors==0.20.1
	touch $@
