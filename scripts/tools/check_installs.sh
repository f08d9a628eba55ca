#!/usr/bin/env bash
# Installs the last commit outside the checkout in three ways, and runs the worked examples on each.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" source
python3 -m venv env
export PATH="$scratch/env/bin:$PATH"
pip install --quiet build mpich

check() {
    mpiexec -n 2 python source/scripts/examples/worked_examples.py | grep -F '[[33, 44], [77, 88]]' >/dev/null
    # The hook for torch is what sets this variable to True.
    ringcoll torchrun --no-python python -c 'import os; assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True"'
    built=$(python -c 'import ringcoll; print(ringcoll.Ring().stats.kernels != "numpy")')
    [ "$built" = "$2" ] || { echo "$1: C extension present is $built, expected $2"; exit 1; }
    pip uninstall --quiet --yes ringcoll
    echo "$1: ok"
}

python -m build --outdir wheels source >build.log 2>&1 || { cat build.log; exit 1; }
pip install --quiet wheels/*abi3*.whl
check "wheel" True

pip install --quiet --no-cache-dir "git+file://$scratch/source"
check "git URL" True

CC=/no/such/compiler pip install --quiet --no-cache-dir "git+file://$scratch/source"
check "no compiler" False
