"""`ringcoll torchrun` puts this folder on PYTHONPATH, so it holds nothing but the hook."""
