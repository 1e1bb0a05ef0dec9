#!/usr/bin/env bash
# Checks that the last commit installs and runs outside the checkout.
# An sdist is built from a clone, and a wheel from that sdist, so one build finds a file that any of them lacks.
# With --all, pip also installs the sdist and the git URL itself, which takes two more builds.
#
# Usage: tools/check_install.sh PYTHON [--all]
set -euo pipefail

python=${1:?give a Python}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# What can go wrong here is a missing file or dependency, so the builds skip optimization, which
# is most of their time. `make test` runs the optimized build.
export SKBUILD_CMAKE_BUILD_TYPE=None
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

git clone --quiet "$root" "$work/clone"
"$python" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"
pip install --quiet build
python -m build --outdir "$work/dist" "$work/clone" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }

check() (
    echo "Installing from $1"
    cd "$(mktemp -d "$work/run.XXXXXX")"
    pip install --quiet --no-compile "$2"
    python -c 'import numpy; numpy.save("m.npy", numpy.arange(6000.0).reshape(1000, 6))'
    python -c 'import _arraystore_kernels as k, pathlib; pathlib.Path(k.__file__).with_name(f"{k.__name__}.pyi").stat()'
    arraystore import m.npy m.arr >/dev/null
    python -m arraystore verify m.arr >/dev/null
    python "$root/tools/demo.py" --rows 5000 | tail -n 1
    pip uninstall --quiet --yes arraystore
)

check "a wheel" "$work"/dist/*.whl
if [[ ${2-} == --all ]]; then
    check "an sdist" "$work"/dist/*.tar.gz
    check "a git URL" "git+$(python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")"
fi
