#!/bin/sh
# Prints a Python that can make a virtual environment: 3.12 or newer if there is one, else 3.11.
# Given a minor version, such as 11, it tries that one first.
for test in "== (3, ${1:-12})" ">= (3, 12)" ">= (3, 11)"; do
    for python in python3.12 python3.13 python3 python python3.14 python3.11 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-9]*/bin/python; do
        "$python" -c "import ensurepip, sys
assert sys.version_info[:2] $test
print(sys.executable)" 2>/dev/null && exit 0
    done
done
exit 1
