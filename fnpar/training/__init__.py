"""Internal: the train state, the parallel step, the loop and checkpoints."""
