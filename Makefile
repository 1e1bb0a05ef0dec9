# Each target sets up a virtual environment of its own. All they need is Python 3.11+ and a C++20 compiler.
#
#   make demo [DATA=file.npz]     the whole job, checked against NumPy
#   make test [ARGS="-k vacuum"]  the tests
#   make test ARGS=--thorough     the slowest tests on every layout
#   make lint                     style, types and the import rules
#   make bench [ARGS="limits"]    the benchmarks

PYTHON ?= python3

# Only the modules that are used get compiled, and only once, though many tests start a process.
unexport PYTHONDONTWRITEBYTECODE

# The installs are editable, so only the extension and the dependencies can go stale.
# The folder itself is listed so that removing a file counts as a change.
BUILD_INPUTS := pyproject.toml kernels $(shell find kernels -type f)

REQUIREMENT_demo := .
REQUIREMENT_test := .[test,lint]
REQUIREMENT_bench := .[bench]

.PHONY: demo test lint bench clean
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python -m tools.demo $(if $(DATA),"$(DATA)")

test: .venv-test/installed
	.venv-test/bin/python -m pytest --numprocesses auto $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/installed
	.venv-bench/bin/python -m tools.bench $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-bench build dist

.venv-%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable "$(REQUIREMENT_$*)"
	touch $@
