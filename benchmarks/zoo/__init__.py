"""Sick and healthy training set-ups that measure the diagnosis: python -m benchmarks.zoo -h."""
