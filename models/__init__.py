"""Models that ship with fedecomp."""
