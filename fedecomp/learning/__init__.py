"""Learning the shared parameters: starts, M-steps and the EM loop."""
