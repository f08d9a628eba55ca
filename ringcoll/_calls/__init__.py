"""A call: check its arguments, plan it, agree with the other ranks, and hand back its result."""
