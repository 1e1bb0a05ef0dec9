# Each target sets up a virtual environment of its own. All they need is Python 3.11+ and a C++20 compiler.
#
#   make demo [DATA=file.npz]     the whole job, checked against NumPy
#   make quick [ARGS=tests/read]  one case of each test that is not marked slow
#   make test [ARGS="-k vacuum"]  the tests
#   make test ARGS=--thorough     every case of every test, at its full length
#   make lint                     style, types and the import rules
#   make fuzz [ARGS="--seed 7"]   malformed stores and the kernel tests, under sanitizers (Linux, GCC)
#   make bench [ARGS="limits"]    the benchmarks

PYTHON ?= python3

# Only the modules that are used get compiled, and only once, though many tests start a process.
unexport PYTHONDONTWRITEBYTECODE

WORKERS := --numprocesses auto --dist worksteal
INSTALL = $(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check

REQUIREMENT_demo := .
REQUIREMENT_test := .[test,lint]
REQUIREMENT_bench := .[bench]
REQUIREMENT_fuzz := .[fuzz]
PIP_OPTIONS_fuzz := --config-settings=cmake.define.ARRAYSTORE_SANITIZE=ON --config-settings=install.strip=false

# Python is not built with the sanitizer, whose library must load first. It hooks `throw`, so it needs C++'s too.
SANITIZED = LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
KERNEL_TESTS := tests/kernels tests/tiles tests/storage/test_kernels.py \
	$(addprefix tests/ops/test_,products.py gram.py chain.py sparse_matmul.py filtered_sums.py) \
	$(addprefix tests/functions/test_,reductions.py differential.py)

.PHONY: demo quick test lint fuzz bench clean
.PRECIOUS: .venv-%/installed .venv-%/built

demo: .venv-demo/built
	.venv-demo/bin/python -m tools.demo $(if $(DATA),"$(DATA)")

quick: .venv-test/built
	.venv-test/bin/python -m pytest $(WORKERS) --quick --durations=10 --durations-min=2 $(ARGS)

test: .venv-test/built
	.venv-test/bin/python -m pytest $(WORKERS) $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/clang-format --dry-run --Werror $(shell find kernels -name "*.[ch]pp")
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

fuzz: .venv-fuzz/built
	$(SANITIZED) .venv-fuzz/bin/python -m pytest --capture=sys --numprocesses auto $(KERNEL_TESTS)
	$(SANITIZED) .venv-fuzz/bin/python -m tools.prove.fuzz $(ARGS)

bench: .venv-bench/built
	.venv-bench/bin/python -m tools.bench $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-fuzz .venv-bench build dist

# The installs are editable, so only the dependencies and the kernels can go stale. This step compiles nothing.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --config-settings=wheel.cmake=false --editable "$(REQUIREMENT_$*)"
	touch $@

# Folders are listed too, so that removing a file counts as a change.
# PREBUILT names a folder that holds the module, built from these same sources.
.venv-%/built: .venv-%/installed $(shell find kernels)
ifdef PREBUILT
	cp "$(PREBUILT)"/_arraystore_kernels.* $(@D)/lib/python3*/site-packages/
else
	$(INSTALL) $(PIP_OPTIONS_$*) --no-deps --editable .
endif
	touch $@
