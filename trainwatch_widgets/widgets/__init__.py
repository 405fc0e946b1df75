"""A Run in, traits out. Nothing here imports TensorFlow."""
