#!/bin/sh
# usage: make_venv.sh FOLDER [VERSION]
# Makes a virtual environment on that version of Python, 3.12 by default.
# An installed one is preferred; failing that, uv downloads one.
set -eu
venv=$1
version=${2:-3.12}

usable() {
    "$1" -c '
import ensurepip, os, sys, sysconfig
sys.exit(sysconfig.get_python_version() != sys.argv[1] or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
' "$version" 2>/dev/null
}

for python in "${PYTHON:-python3}" "python$version" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version"*/bin/python \
    "$HOME"/.local/share/uv/python/cpython-"$version"*/bin/python3; do
    if usable "$python"; then
        exec "$python" -m venv --clear "$venv"
    fi
done

echo "No Python $version with headers is installed, so uv will download one." >&2
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
if ! uv=$(command -v uv); then
    python3 -m pip install --quiet --target "$tools" uv
    uv=$tools/bin/uv
fi
"$uv" venv --clear --seed --managed-python --python "$version" "$venv"
