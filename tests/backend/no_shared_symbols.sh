#!/bin/sh
# An inline function that is emitted into an object for AVX-512 is a weak symbol, and the linker may
# pick that copy for callers on any CPU. So the objects of real instruction sets must have none.
set -eu
for object in "$@"; do
  case "$object" in *emulations*) continue ;; esac
  symbols=$(nm -C --defined-only "$object")
  if echo "$symbols" | grep ' W '; then
    echo "$object defines the functions above for other objects to share"
    exit 1
  fi
done
