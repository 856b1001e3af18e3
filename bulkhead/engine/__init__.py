"""Batch generation for Python programs: the same actors, with no HTTP. See docs/engine.md."""
