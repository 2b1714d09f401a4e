"""Q for given parameters: densities as contractions, block updates, and running them over chunks of samples."""
