"""Runs a script on 2 ranks, started as `ringcoll bench` starts its own.

python scripts/benchmarks/fair.py SCRIPT [ARGUMENT ...]
"""

import sys

from ringcoll._cli.bench import launch_fairly

sys.exit(launch_fairly([sys.executable, *sys.argv[1:]], 2))
