#!/usr/bin/env bash
# Greets its arguments.
set -euo pipefail

echo "Hello, ${*:-world}"
