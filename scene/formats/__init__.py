"""Splat files: one module a format. `splats` chooses among them by file name."""
