# Each target sets up what it needs, in a virtual environment with an MPI library from PyPI.
PYTHON ?= python3
MPI ?= mpich
VENV ?= .venv-$(MPI)
# `make test TORCH=` leaves torch and its tests out.
TORCH ?= torch==2.13.0

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet
export PATH := $(BIN):$(PATH)
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe
RUN := OMP_NUM_THREADS=1 mpiexec -n

.PHONY: demo test test-slow lint bench clean

demo: $(VENV)/.installed
	$(RUN) 2 python scripts/worked_examples.py
	$(RUN) 4 python scripts/worked_examples.py
	$(RUN) 2 python scripts/train_digits.py
	$(RUN) 2 python -m ringcoll bench --collectives allreduce --factor 16

test: $(VENV)/.testable
	"$(BIN)/python" -m pytest -q $(ARGS)

test-slow: $(VENV)/.testable
	"$(BIN)/python" -m pytest -q -m slow $(ARGS)

lint: $(VENV)/.testable
	$(PIP) ruff mypy
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

bench: $(VENV)/.testable
	$(RUN) 2 python scripts/benchmarks/cases.py

clean:
	rm -rf .venv-* build dist *.egg-info ringcoll/*.so

$(VENV)/.installed: setup.cfg setup.py $(wildcard ringcoll/csrc/*)
	$(PYTHON) -m venv "$(VENV)"
	$(PIP) --editable ".[$(MPI),examples]"
	touch "$@"

$(VENV)/.testable: $(VENV)/.installed
	$(PIP) --editable ".[test]" $(TORCH)
	touch "$@"
