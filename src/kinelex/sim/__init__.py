"""Tasks, roll-outs and their statistics."""
