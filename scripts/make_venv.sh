#!/bin/sh
# usage: make_venv.sh FOLDER
# Makes a virtual environment on Python 3.12, the newest for which nvFuser has a wheel.
# An installed 3.12 is preferred; failing that, uv downloads one.
set -eu
venv=$1

usable() {
    "$1" -c '
import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info[:2] != (3, 12) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
' 2>/dev/null
}

for python in "${PYTHON:-python3}" python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python \
    "$HOME"/.local/share/uv/python/cpython-3.12*/bin/python3.12; do
    if usable "$python"; then
        exec "$python" -m venv --clear "$venv"
    fi
done

echo "No Python 3.12 with headers is installed, so uv will download one." >&2
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
if ! uv=$(command -v uv); then
    python3 -m pip install --quiet --target "$tools" uv
    uv=$tools/bin/uv
fi
"$uv" venv --clear --seed --managed-python --python 3.12 "$venv"
