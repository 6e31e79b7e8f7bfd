"""Decoding, undistortion, and the stores behind --data_device."""
