"""The pytest plugin. pytest_ringcoll.py, beside the package, decides whether to load it."""
