"""What tests, the chaos runs and the benchmarks share."""
