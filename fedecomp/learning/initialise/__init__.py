"""Where EM starts.

`scales` puts each variable on the data's scale. `sites` says which latents are guessed, and from which observations.
`features` turns those into a matrix, `guesses` holds the ways to divide its rows among states, and `numbering` fits the
states' numbers to what is known of them. `seeds` puts these together, and `starts` fits parameters to the seeds.
`moves` makes better seeds from a fit.
"""
