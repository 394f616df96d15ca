#!/usr/bin/env bash
# Install, then lint, type-check and test. Flags go to pytest.
source "$(dirname "$0")/common.sh"
cd "$root"
install tests/requirements.txt
"$PYTHON" -m ruff check
"$PYTHON" -m ruff format --check
"$PYTHON" -m mypy
"$PYTHON" -m pytest "$@"
