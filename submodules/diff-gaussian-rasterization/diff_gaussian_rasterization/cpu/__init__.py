"""The `cpu` back end: the C++ of `csrc/cpu`, behind ctypes."""
