# Each target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=...`.

PYTHON ?= python3 python python3.12 python3.13 python3.14
BIN := .venv/bin

PYTEST := $(BIN)/python -m pytest -n auto

# What each configuration of test-portability runs. For all of it: make test-generic TESTS=tests
SEMANTICS := tests/ops tests/autodiff tests/frontend \
  tests/axis/test_fold.py::test_empty_rows_and_no_rows \
  tests/axis/test_scan_takeover.py::test_n_steps_is_checked
MACHINE_CODE := tests/targets/test_operations.py tests/targets/test_maths.py \
  tests/promises/test_same_bits.py tests/promises/test_masking.py tests/special/test_gamma.py \
  tests/axis/test_fold.py::test_any_axis_and_direction \
  tests/promises/test_shapes.py::test_vector_loads_stay_within_their_arrays \
  tests/axis/test_fold.py::test_rows_of_any_width_of_element_are_transposed_whole \
  tests/axis/test_associative.py::test_a_combine_that_does_not_commute_is_exact_at_every_length \
  tests/axis/test_associative.py::test_it_is_exact_for_every_number_of_rows \
  tests/axis/test_associative.py::test_boolean_members_make_a_segmented_sum \
  tests/axis/test_functions.py::test_against_numpy_and_scipy \
  tests/differential/test_differential.py::test_random_program
PORTABILITY := $(if $(filter x86_64,$(shell uname -m)),test-avx2) test-generic test-no-fastmath \
  test-float32 test-debugmode

.PHONY: demo test test-portability $(PORTABILITY) test-workers test-packaging test-differential \
  lint bench bench-gpu clean

demo: .venv/.base
	$(BIN)/python -m scalarscan

test: .venv/.dev
	$(PYTEST)

test-portability: $(PORTABILITY)

test-avx2: .venv/.dev
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma \
	  $(PYTEST) --target=cpu $(or $(TESTS),$(MACHINE_CODE))

test-generic: .venv/.dev
	NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= $(PYTEST) --target=cpu $(or $(TESTS),$(MACHINE_CODE))

test-no-fastmath: .venv/.dev
	PYTENSOR_FLAGS=$$PYTENSOR_FLAGS,numba__fastmath=False \
	  $(PYTEST) --target=cpu $(or $(TESTS),$(MACHINE_CODE))

test-float32: .venv/.dev
	PYTENSOR_FLAGS=$$PYTENSOR_FLAGS,floatX=float32 $(PYTEST) --target=cpu $(or $(TESTS),$(SEMANTICS))

test-debugmode: .venv/.dev
	$(PYTEST) --target=debug -k debug $(or $(TESTS),$(SEMANTICS))

test-workers: .venv/.dev
	$(PYTEST) --dist=loadfile -m workers tests/workers

test-packaging: .venv/.dev
	$(PYTEST) -m packaging tests/packaging

# For example: make test-differential OPTIONS='--count 200 --seed 7 --jobs 2'
test-differential: .venv/.dev
	$(BIN)/python -m tests.differential $(OPTIONS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks

bench-gpu: .venv/.gpu
	$(BIN)/python -m benchmarks --gpu

clean:
	rm -rf .venv build *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis \
	  .import_linter_cache

$(BIN)/pip:
	@for python in $(PYTHON); do \
	  if $$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then \
	    echo "Creating .venv with $$python"; exec $$python -m venv .venv; \
	  fi; \
	done; \
	echo "scalarscan needs Python 3.12 or later, and none of these is: $(PYTHON)." >&2; \
	echo "Install one, or name it: make PYTHON=/path/to/python3.12" >&2; \
	exit 1

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.base

.venv/.gpu: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[cuda]'
	touch $@
