PYTHON ?= python3
OUT ?= gpu-results
BIN := .venv/bin
OLDEST := .venv-oldest/bin

# A stamp says how much .venv holds: the package, the dashboard too, or everything for development. A target that
# needs little asks for the fullest stamp that is there already.
PACKAGE := $(firstword $(wildcard .venv/installed .venv/installed-dashboard) .venv/installed-package)
DASHBOARD := $(firstword $(wildcard .venv/installed) .venv/installed-dashboard)
SLOW := The first install takes minutes, because torch and its CUDA libraries are several gigabytes.

.PHONY: check test test-oldest test-emulated lint dashboard gpu
.NOTPARALLEL: # two installs must not write to one environment at once

# Run the conformance suites on rudnn's kernels: on the GPU if there is one, else interpreted.
check: $(PACKAGE)
	$(BIN)/rudnn check $(ARGS)

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile $(ARGS)

# The kernel and compile tests again, on the oldest supported torch and triton.
test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 $(OLDEST)/pytest -n auto --dist loadfile -m kernels $(ARGS)

# A seeded sample of the suites' cases, compiled and emulated, on the newest and the oldest triton.
test-emulated: .venv/installed .venv-oldest/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto tests/conformance/devices/sample_of_suites.py $(ARGS)
	OMP_NUM_THREADS=1 $(OLDEST)/pytest -n auto tests/conformance/devices/sample_of_suites.py -k sm_90 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboard: $(DASHBOARD)
	$(BIN)/rudnn dashboard --history dashboard/history --history .rudnn/history $(ARGS)

# For a GPU runner without a network: it installs nothing. DEVICE=cpu rehearses, and TUNE=1 searches plans too.
gpu:
	PYTHONPATH=.:reference:conformance $(PYTHON) -m rudnn_conformance._performance.make_gpu.gpu_run --out "$(OUT)" \
		$(if $(DEVICE),--device $(DEVICE)) $(if $(TUNE),--tune) $(ARGS)

# $(call install,what pip installs,the same in words)
define install
	@echo "Installing $(2) into .venv. $(SLOW)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable "$(1)"
	@touch $@
endef

.venv/installed-package: pyproject.toml constraints.txt
	$(call install,.,rudnn and its dependencies)

.venv/installed-dashboard: pyproject.toml constraints.txt
	$(call install,.[dashboard],rudnn and the dashboard)

.venv/installed: pyproject.toml constraints.txt
	$(call install,.[dev],rudnn and the development tools)

.venv-oldest/installed: pyproject.toml constraints.txt
	@echo "Installing rudnn with the oldest supported torch and triton into .venv-oldest. $(SLOW)"
	$(PYTHON) -m venv .venv-oldest
	grep -vE '^(torch|triton)==' constraints.txt > .venv-oldest/constraints.txt
	$(OLDEST)/pip install --constraint .venv-oldest/constraints.txt --editable ".[dev]" torch==2.11.0 triton==3.6.0
	touch $@
