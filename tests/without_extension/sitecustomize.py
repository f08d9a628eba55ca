"""With this folder on PYTHONPATH, every process runs as if the C extension had not been built."""

import sys

sys.modules["ringcoll._native"] = None
