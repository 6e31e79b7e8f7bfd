"""One file per dataset format. Each returns the plain description in `description.py`."""
