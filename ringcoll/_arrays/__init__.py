"""NumPy, torch and other values as memory."""
