#!/usr/bin/env bash
# Runs the tests, first setting up .venv unless a virtual environment is active. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
if [ -z "${VIRTUAL_ENV:-}" ]; then
  python3 -m venv .venv
  . .venv/bin/activate
fi
python -c "import xdist, hypothesis, umbridge, zoapmc_configs" 2>/dev/null || pip install -q -e ".[test]"
OMP_NUM_THREADS=1 exec python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup "$@"
