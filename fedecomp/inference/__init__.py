"""Inference: the kinds of block of Q, and the sweep over them."""
