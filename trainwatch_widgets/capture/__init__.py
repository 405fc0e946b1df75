"""All that reaches into a training step. README.md beside this file explains how."""
