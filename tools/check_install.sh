#!/usr/bin/env bash
# Checks that the package installs and runs outside the checkout: from a wheel, an sdist and a git URL.
# The git URL installs the last commit, without uncommitted changes.
#
# Usage: tools/check_install.sh PYTHON, where PYTHON has the `build` package.
set -euo pipefail

builder=${1:?give a Python that has the build package}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# What can go wrong here is a missing file or dependency, so the three builds skip optimization, which
# is most of their time. `make test` runs the optimized build.
export SKBUILD_CMAKE_BUILD_TYPE=None
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

"$builder" -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
"$builder" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"

check() (
    echo "Installing from $1"
    cd "$(mktemp -d "$work/run.XXXXXX")"
    pip install --quiet "$2"
    python -c 'import numpy; numpy.save("m.npy", numpy.arange(6000.0).reshape(1000, 6))'
    arraystore import m.npy m.arr >/dev/null
    python -m arraystore verify m.arr >/dev/null
    python "$root/tools/demo.py" --rows 5000 | tail -n 1
    pip uninstall --quiet --yes arraystore
)

check "a wheel" "$work"/dist/*.whl
check "an sdist" "$work"/dist/*.tar.gz
check "a git URL" "git+$(python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")"
