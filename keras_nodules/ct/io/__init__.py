"""Scan I/O: discovery, file formats and validation."""
