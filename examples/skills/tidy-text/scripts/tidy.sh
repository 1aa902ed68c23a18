#!/usr/bin/env bash
# Removes trailing spaces and tabs, and keeps the line endings.
set -euo pipefail

sed -i -E 's/[ \t]+(\r?)$/\1/' -- "${@:?name the files to tidy}"
