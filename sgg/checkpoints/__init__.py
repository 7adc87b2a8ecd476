"""Importing the checkpoints of other codebases as runs. Each codebase has a `Converter`."""
