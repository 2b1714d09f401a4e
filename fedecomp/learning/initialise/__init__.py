"""Where EM starts: the data's scales, and first guesses at latents and parameters."""
