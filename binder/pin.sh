#!/bin/sh
# Rewrites requirements.txt with the versions that CI tests. Run it from the repository's root.
exec "${UV:-.venv/bin/uv}" pip compile --quiet --no-annotate \
  --python-version 3.11 --python-platform x86_64-manylinux_2_28 \
  --custom-compile-command "sh binder/pin.sh" \
  --extra demo --constraint constraints.txt --no-emit-package tensorflow \
  pyproject.toml binder/requirements.in -o binder/requirements.txt
