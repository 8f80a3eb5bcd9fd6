"""Pre-training and evaluation on unlabeled text."""
