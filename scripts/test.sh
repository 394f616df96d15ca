#!/usr/bin/env bash
# Install, then lint, type-check and test. Flags go to pytest.
source "$(dirname "$0")/common.sh"
cd "$root"
install tests/requirements.txt
"$PYTHON" -m ruff check
"$PYTHON" -m ruff format --check
"$PYTHON" -m mypy
OMP_NUM_THREADS=1 "$PYTHON" -m pytest -n 2 --dist loadfile "$@"
