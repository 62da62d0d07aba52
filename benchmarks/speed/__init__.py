"""Times fnpar and its peers, interleaved, on the same inputs: `python -m benchmarks.speed`."""
