#!/usr/bin/env bash
# Exports to a TorchRL checkout, then runs TorchRL's linters and the exported tests there.
set -uo pipefail
checkout=${1:?usage: rehearse.sh CHECKOUT [PYTEST_ARGUMENT...]}
shift
python "$(dirname "$0")/export.py" "$checkout" || exit
cd "$checkout" || exit

configs=torchrl/trainers/algorithms/configs
library=$(find torchrl/suft $configs/suft $configs/__init__.py -name '*.py')
sources="$library $(echo test/suft/*.py sota-implementations/suft/*.py)
  benchmarks/test_suft_benchmark.py .github/unittest/linux_sota/scripts/test_sota.py"
yaml=$(echo test/suft/*.yaml sota-implementations/suft/*.yaml)
page=docs/source/reference/suft.rst

exit_status=0
run_check() {
  if "$@"; then echo "passed: $1"; else echo "FAILED: $1" && exit_status=1; fi
}

# The hooks of .pre-commit-config.yaml. The first three rewrite files.
run_check pyupgrade --py311-plus --exit-zero-even-if-changed $sources
run_check autoflake --in-place --remove-unused-variables --remove-all-unused-imports $sources
run_check ufmt --quiet format $sources
run_check flake8 --config=setup.cfg $sources
run_check pydocstyle $library
run_check codespell $sources $yaml $page sota-check/run_suft.sh
run_check check-docstring-first $sources
run_check check-yaml $yaml
run_check mixed-line-ending --fix=lf $sources $yaml $page
run_check end-of-file-fixer $sources $yaml $page
run_check scripts/check-docstring-args $library
run_check scripts/check-sphinx-section-underline $page

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
run_check pytest --doctest-modules torchrl/suft test/suft "$@"
exit $exit_status
