"""`ringcoll torchrun` and `exec` put this folder on PYTHONPATH, so it holds only the hook."""
