PYTHON ?= python3
OUT ?= results
DEVICE ?= cuda
BIN := .venv/bin
FLOORS := .venv/floors/bin
OLDEST_TRAINERS := accelerate==1.10.1 lightning==2.5.1 torchdata==0.11.0 transformers==5.25.0

.PHONY: demo test test-slow release-check test-older test-floors lint docs bench gpu-check

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not release"

test-slow: .venv/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "slow and not release"

# Before a release: the oldest dependencies and trainers, the other compile targets, and all of Triton's interpreter.
release-check: .venv/.test test-older test-floors
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m release

# In an environment of its own, since TRL and its packages need the newest Transformers.
test-older:
	$(PYTHON) -m venv .venv/older
	.venv/older/bin/pip install -q torch==2.13.0
	.venv/older/bin/pip install -q torch==2.13.0 -e . datasets pytest pytest-timeout $(OLDEST_TRAINERS)
	.venv/older/bin/python -m pytest -q tests/integrations/test_lightning.py tests/integrations/test_transformers.py tests/integrations/test_versions.py tests/integrations/test_packed_trainers.py
	.venv/older/bin/python -m pytest -q tests/integrations/test_trainers.py -k "killed_twice and (lightning or accelerate)" -m "not release"

# The oldest versions that the package allows. Installing it must change none of them.
# This torch brings a Triton that is too old, so the kernels get 3.4 by themselves. Its AMD target needs ROCm.
# They are also compiled with 3.6, which the H100 had.
test-floors:
	$(PYTHON) -m venv .venv/floors
	$(FLOORS)/pip install -q torch==2.6.0 numpy==1.26.4 numba==0.60.0 hypothesis pandas pytest pytest-timeout pytest-xdist torchdata
	$(FLOORS)/pip freeze | grep -Ei '^(torch|triton|numpy|numba|llvmlite)==' > .venv/floors/before.txt
	$(FLOORS)/pip install -q -e .
	$(FLOORS)/pip freeze | grep -Ei '^(torch|triton|numpy|numba|llvmlite)==' | diff .venv/floors/before.txt -
	$(FLOORS)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not release"
	$(FLOORS)/python -m pytest -q -n 2 tests/functions/test_tracing.py -k "not inductor"
	$(FLOORS)/pip install -q --no-deps --upgrade --target .venv/floors/triton triton==3.4.0
	PYTHONPATH="$(CURDIR)/.venv/floors/triton" $(FLOORS)/python -m pytest -q -n 2 --dist worksteal tests/kernels -k "not gfx942"
	$(FLOORS)/pip install -q --no-deps --upgrade --target .venv/floors/triton triton==3.6.0
	PYTHONPATH="$(CURDIR)/.venv/floors/triton" $(FLOORS)/python -m pytest -q tests/kernels/test_compiled.py -k 90

lint: .venv/.lint .venv/.test .venv/.bench
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.docs .venv/.test
	$(BIN)/python -m pdoc --docformat google --no-show-source --output-directory build/api gpusample \
	    $(subst /,.,$(basename $(wildcard gpusample/integrations/[a-z]*.py gpusample/compat/[a-z]*.py)))

# Streaming's own dependencies would downgrade NumPy and Transformers, and its shuffles need none of them.
bench: .venv/.bench
	$(BIN)/pip install -q --no-deps mosaicml-streaming==0.13.0
	$(BIN)/python -m bench --out "$(OUT)"

# Uses $(PYTHON)'s own packages and installs nothing. Every step runs, and any that fails fails the whole.
# The tests run in two halves at once, since compiling and starting processes take most of their time.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export PYTHONUNBUFFERED := 1
gpu-check: SHELL := bash
gpu-check:
	mkdir -p "$(OUT)"; set -o pipefail; failed=0; \
	$(PYTHON) -m pytest -q -m gpu tests/gpu > "$(OUT)/tests-host.txt" 2>&1 & \
	$(PYTHON) -m pytest -q -m gpu --ignore tests/gpu 2>&1 | tee "$(OUT)/tests.txt" || failed=1; \
	wait $$! || failed=1; cat "$(OUT)/tests-host.txt"; \
	$(PYTHON) -m gpusample doctor --device $(DEVICE) --json | tee "$(OUT)/doctor.json" || failed=1; \
	$(PYTHON) -m bench --quick --device $(firstword $(subst :, ,$(DEVICE))) --out "$(OUT)" || failed=1; \
	exit $$failed

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

.venv/.%: .venv/.base
	$(BIN)/pip install -q torch==2.13.0 -e ".[$*]"
	touch $@
