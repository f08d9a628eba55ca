# Each target sets up what it needs, in a virtual environment with an MPI library from PyPI.
PYTHON ?= python3
MPI ?= mpich
VENV ?= .venv-$(MPI)
# `make test TORCH=` leaves torch and its tests out.
TORCH ?= torch==2.13.0
# So does `JAX=` for JAX, which is left out with torch unless it is named: `TORCH= JAX=jax`.
JAX ?= $(if $(TORCH),jax==0.10.2)
# What `make test-slow` trains with under `ringcoll torchrun`. These too are left out with torch.
TRAINERS ?= $(if $(TORCH),accelerate==1.16.0 lightning==2.6.6 transformers==5.27.1)

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --no-compile
# Modules are compiled on first use instead, and every rank would repeat that if it were not saved.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH)
RUN := "$(BIN)/ringcoll" run -n

.PHONY: demo demo-horovod test test-slow lint bench compare sanitize wheel clean

demo: $(VENV)/.installed
	$(RUN) 2 scripts/examples/worked_examples.py
	$(RUN) 4 scripts/examples/worked_examples.py
	$(RUN) 4 scripts/examples/explicit_ring.py
	$(RUN) 2 scripts/examples/train_digits.py
	"$(BIN)/ringcoll" bench --collectives allreduce --factor 16

demo-horovod: $(VENV)/.testable
	"$(BIN)/poprun" --num-replicas 8 --num-instances 4 python scripts/examples/horovod_hello.py

test: $(VENV)/.testable
	"$(BIN)/python" -m pytest -q $(ARGS)

test-slow: $(VENV)/.testable $(VENV)/mpi-pytest
	$(if $(TRAINERS),$(PIP) $(TORCH) $(TRAINERS))
	"$(BIN)/python" -m pytest -q -m slow $(ARGS)

lint: $(VENV)/.testable
	$(PIP) ruff mypy import-linter
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

bench: $(VENV)/.testable
	"$(BIN)/python" scripts/benchmarks/fair.py scripts/benchmarks/cases.py

compare: $(VENV)/.testable
	"$(BIN)/python" scripts/benchmarks/compare.py $(ARGS)

sanitize: $(VENV)/.testable
	scripts/tools/sanitize.sh

wheel:
	$(PYTHON) -m venv --clear build/tools
	build/tools/bin/python -m pip install --quiet auditwheel build patchelf
	rm -rf build/unrepaired
	build/tools/bin/python -m build --outdir build/unrepaired
	PATH="$(abspath build/tools/bin):$$PATH" auditwheel repair --wheel-dir dist build/unrepaired/*.whl

clean:
	rm -rf .venv-* build dist *.egg-info ringcoll/*.so

# Apart, because its package has the same name as pytest-mpi's.
$(VENV)/mpi-pytest: | $(VENV)/.testable
	$(PIP) --no-deps --target "$@" mpi-pytest

$(VENV)/.installed: PACKAGES = --editable ".[$(MPI),examples]"
$(VENV)/.testable: PACKAGES = --editable ".[$(MPI),examples,test]" --editable dropin $(TORCH) $(JAX)
$(VENV)/.installed $(VENV)/.testable: setup.cfg setup.py $(wildcard ringcoll/csrc/*)
	$(PYTHON) -m venv "$(VENV)"
	$(PIP) $(PACKAGES)
	touch "$(VENV)/.installed" "$@"
