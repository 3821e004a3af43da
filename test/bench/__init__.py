"""The benchmarks. Each module with a `run` function is one; measure.py and shop.py serve them all."""
