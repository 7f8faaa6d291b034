"""Helpers that compile nothing: threads, progress, array types, indexing and formatting."""
