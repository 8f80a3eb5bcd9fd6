"""Sentence splitting and tokenization."""
