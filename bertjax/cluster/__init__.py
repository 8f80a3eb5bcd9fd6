"""Launches and supervises a command on multiple hosts, independently of any model."""
