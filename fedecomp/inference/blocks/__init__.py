"""The kinds of block of Q, one to a file. `inference/kinds.py` registers them."""
