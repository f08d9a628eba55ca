"""Who is slow? Each rank records its calls, and one process makes a trace of them all."""
