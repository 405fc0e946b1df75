"""What watching costs. Run `python -m benchmarks.overhead --help` from the repository's root."""
