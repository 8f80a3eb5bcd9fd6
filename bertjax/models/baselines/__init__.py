"""Baseline models that preceded BERT. Each maps `Tokens` to `Features`, so it works with any task head."""
