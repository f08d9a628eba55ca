"""A call: describe.py checks it, plan.py plans it, and run.py runs it with the other ranks."""
