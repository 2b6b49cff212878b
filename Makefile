PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/common/* csrc/cpu/* csrc/lock/* csrc/reader/*)

# The extra that matches torch's CUDA version, if torch sees a GPU.
GPU_EXTRA := import torch; print(torch.cuda.is_available() * f"[cuda{str(torch.version.cuda)[:2]}]")

# The tests start hundreds of processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu test-slow lint sanitize sanitize-cpp clean

demo: $(VENV)/runtime-installed
	$(BIN)/heterps train --demo

# A thread that wakes must not preempt others: gloo's would spin while they hold its lock.
BATCH = $(shell chrt --batch 0 true 2>/dev/null && echo chrt --batch 0)

# Tests of deadlines mostly sleep, so more workers than cores pay.
test: $(VENV)/installed
	$(BATCH) $(BIN)/python -m pytest -n 4 -m "not slow"

# One rank's whole path, and a first look at ranks, tiers, threads, checkpoints and the server.
QUICK := backend engine nn table/test_*.py table/tiers/test_random_use.py threads/test_interrupts.py \
  comm/test_sharded_tables.py checkpoint/test_stored_*.py checkpoint/test_deltas.py \
  serving/test_served_life.py trainers/test_fit.py test_seeded_runs.py test_interface.py

test-quick: $(VENV)/installed
	$(BATCH) $(BIN)/python -m pytest -n 3 -m "not slow" $(addprefix tests/,$(QUICK))

# Every kernel, and every transport: peer memory, NCCL, relays and the fallback.
ON_GPU := backend engine frameworks inference nn program table comm/test_sharded_tables.py comm/dense/test_allreduce.py \
  comm/test_network_calls.py comm/test_retrieval_on_ranks.py comm/dense/test_rms_norm.py \
  checkpoint/test_background.py serving/test_served_life.py test_seeded_runs.py

test-gpu: $(VENV)/installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	$(BIN)/python -m pytest -n 8 -m "not slow" -k cuda $(addprefix tests/,$(ON_GPU))

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 -m slow

# mypy finds a package by its folder's name, so it reaches trainers/ through a link.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	mkdir -p $(VENV)/typed && ln -sfn ../../trainers $(VENV)/typed/heterps_trainers
	MYPYPATH=$(VENV)/typed $(BIN)/mypy -p heterps -p heterps_trainers

# Without torch's cache, each tensor has its own bounds. API errors are left out, because
# cuda-bindings asks the driver for every function that it knows, newer ones too.
sanitize: $(VENV)/installed
	for tool in memcheck racecheck; do \
	  PYTHONFAULTHANDLER=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	    --report-api-errors no --error-exitcode 1 --target-processes all \
	    $(BIN)/torchrun --nproc-per-node 3 tests/every_kernel.py || exit; \
	done

sanitize-cpp: $(VENV)/installed
	$(BIN)/python tests/sanitizers/run.py

clean:
	rm -rf $(VENV) build dist *.egg-info heterps/backend/*.so trainers/reading/*.so

$(VENV)/runtime-installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".$$($(BIN)/python -W ignore -c '$(GPU_EXTRA)')"
	touch $@

# Given a name and not a path, pip adds the extra to the installed heterps and compiles nothing.
$(VENV)/installed: $(VENV)/runtime-installed
	$(BIN)/pip install --quiet "heterps[dev]"
	touch $@
