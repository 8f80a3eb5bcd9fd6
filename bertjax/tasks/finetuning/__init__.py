"""Supervised tasks: classification, token tagging, extractive question answering and multiple choice."""
