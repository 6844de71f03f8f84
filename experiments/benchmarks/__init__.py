"""The jobs of `benchmark.py`. Each takes a `Bench`, and reports its rows to it."""
