"""Has models answer benchmarks, from their weights or through an endpoint, and stores the graded responses."""
