"""Check the arguments, agree with the other ranks, fetch a cached plan and run it."""
