#!/usr/bin/env bash
# Checks that the last commit installs and runs outside the checkout.
# An sdist is built from a clone, and a wheel from that sdist, so one build finds a file that any of them lacks.
# With --all, pip also installs the sdist and the git URL itself, which takes two more builds.
# With --keep, the wheel's compiled module is copied to FOLDER.
#
# Usage: tools/check_install.sh PYTHON [--all | --keep FOLDER]
set -euo pipefail

python=${1:?give a Python}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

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
if [[ ${2-} == --keep ]]; then
    python -m zipfile --extract "$work"/dist/*.whl "$work/wheel"
    mkdir -p "${3:?give a folder}"
    cp "$work"/wheel/_arraystore_kernels.* "$3"
elif [[ ${2-} == --all ]]; then
    # What can go wrong here is a missing file or dependency, so these builds skip optimization.
    export SKBUILD_CMAKE_BUILD_TYPE=None
    check "an sdist" "$work"/dist/*.tar.gz
    check "a git URL" "git+$(python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")"
fi
