"""Times fedecomp's public API beside other libraries. Run `python -m benchmarks --help` in a checkout."""
