"""Measurements of kbit beside its peers. Run them with `make bench`."""
