# Every target sets up what it needs, in .venv. gpu-check is the exception: it must work offline.
PYTHON ?= python3
BIN := .venv/bin
# The tests' models are too small to keep several threads busy.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# Debian's and Colab's Python may lack ensurepip; their own pip then fills the environment.
WITHOUT_ENSUREPIP := { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; }
NATIVE := $(shell find csrc -type f)

.PHONY: demo test quick-test lint format bench gpu-check install

demo: install
	$(BIN)/cvae-fast train pendulum

test: install
	$(PYTEST)

quick-test: install
	$(PYTEST) -m "not emulation"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/cuda_shim/*
	$(BIN)/mypy --num-workers auto

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE) tests/cuda_shim/*

bench: install
	$(BIN)/python -m bench

# With the Python that already has the GPU's torch. OUT names a folder for the results, and STAGE only some stages.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(if $(OUT),--out "$(OUT)") $(addprefix --stage ,$(STAGE))

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv || $(WITHOUT_ENSUREPIP)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
