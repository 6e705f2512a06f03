#!/usr/bin/env bash
# Installs jaxattn as a user would, in a new environment outside the checkout, and generates text.
#
#   check-install.sh PYTHON wheel|git [oldest]
#
# pip resolves the versions. With `oldest`, it takes those of constraints-oldest.txt instead, and a
# part of the tests runs.
set -euo pipefail
python=${1:?Give a Python.} kind=${2:?Give wheel or git.} age=${3:-newest}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m venv "$work/env"
cd "$work"
export JAX_PLATFORMS=cpu
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

pins=() build=()
if [ "$age" = oldest ]; then
    pins=(--constraint "$root/constraints-oldest.txt") build=(--no-build-isolation)
    pip install "${pins[@]}" hatchling
fi
if [ "$kind" = wheel ]; then
    pip wheel --no-deps "${build[@]}" --wheel-dir dist "$root"
    url=file://$(echo "$work"/dist/*.whl)
else
    url=git+file://localhost$root  # pip 23 wants a host.
fi

# The base install works alone, and says what `generate` lacks.
pip install "jaxattn @ $url" "${pins[@]}"
if env/bin/python -m pip list | grep -iE '^(transformers|nvidia|jax.cuda)'; then exit 1; fi
env/bin/jaxattn backends | grep '^decode'
generate=(env/bin/jaxattn generate --model HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 8)
if "${generate[@]}" "The capital of France is" 2>refusal; then exit 1; fi
grep -F '[models]' refusal

pip install "jaxattn[models] @ $url" "${pins[@]}"
"${generate[@]}" --chat "What is the capital of France?" | grep Paris

if [ "$age" = oldest ]; then
    pip install "${pins[@]}" pytest pytest-timeout pytest-xdist
    cp -r "$root"/{tests,pyproject.toml} .
    env/bin/python -m pytest -q -n 2 -m "not exhaustive" -k "not mosaic and not reference" \
        tests/attention/test_{conformance,features,cacheless,checked}.py \
        tests/cache/test_{attend,features,reuse}.py tests/sparse/test_chosen.py \
        tests/recurrent/test_{conformance,manager}.py tests/models/test_checkpoint.py
fi
