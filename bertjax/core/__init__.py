"""Errors, configs, file utilities and the types that every other package shares."""
