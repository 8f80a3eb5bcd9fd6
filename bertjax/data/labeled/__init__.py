"""Readers for labeled examples, from published task files and user-supplied tables."""
