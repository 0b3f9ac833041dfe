"""Tools for working on kbit. The Makefile runs them."""
