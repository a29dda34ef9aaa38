#!/usr/bin/env bash
# Runs the tests marked "gpu", then the benchmarks on CUDA. Arguments are passed to pytest.
set -uo pipefail
cd "$(dirname "$0")/.."

python -m pytest -m gpu -n 12 -q --tb=short "$@" tests/test_tutorials.py \
    tests/integration/test_{compilation,devices}.py \
    tests/experiments/{storage,training}
exit_status=$?
python benchmarks/overhead.py loops --device cuda:0 --seconds 6
python benchmarks/peers.py sac-hopper dqn-boxing --device cuda:0 --peers sb3 --seconds 4
exit $exit_status
