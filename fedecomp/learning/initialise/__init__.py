"""Where EM starts: `scales` puts each variable on the data's scale, `seeds` guesses the latents, `starts` fits them."""
