PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
SEARCH_TESTS := tests/search tests/kernels/test_sorting.py tests/test_voting.py tests/metric_learning/test_loss.py

.PHONY: demo lab test check test-processors bench

demo: $(VENV)/has-core  ## Classify sample data.
	$(BIN)/knn --demo

lab: $(VENV)/has-lab  ## Open the notebooks.
	$(BIN)/jupyter lab notebooks

test: $(VENV)/has-dev $(VENV)/has-imblearn  ## Run the tests, the examples in the docs, and the notebooks.
	$(BIN)/pytest -n auto --dist loadfile --nbval --nbval-current-env

check: $(VENV)/has-dev  ## Check style, types and the direction of imports.
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each of these compiles afresh. The first needs a processor with AVX2.
test-processors: $(VENV)/has-dev  ## Run the kernels' tests on 8 lanes, on generic code, and with bounds checks.
ifneq (,$(filter x86_64 AMD64,$(shell uname -m)))
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2 $(BIN)/pytest -n auto $(SEARCH_TESTS)
endif
	NUMBA_CPU_NAME=generic NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n auto --dist loadfile $(SEARCH_TESTS) tests/selection

bench: $(VENV)/has-bench $(VENV)/has-imblearn  ## Time knnkit beside its peers: make bench DATA=directory
	$(BIN)/python -m benchmarks $(DATA)

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("knnkit needs Python 3.15 or later. Name one with PYTHON=python3.15.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Its requirements would hold scikit-learn a release back, so they are skipped.
$(VENV)/has-imblearn: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --no-deps imbalanced-learn sklearn-compat
	touch $@

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
