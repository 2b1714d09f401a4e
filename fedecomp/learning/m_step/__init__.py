"""The M-step: a rule for each kind of parameter."""
