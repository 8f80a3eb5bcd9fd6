"""Training and evaluation on labeled examples."""
