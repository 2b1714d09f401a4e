"""A model's log densities as sums of products of tensors, and their expectations under Q."""
