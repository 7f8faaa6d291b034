"""Steps that change the training rows: `bootstrap` uses `averaging`, and `pruning` uses `leave_one_out`."""
