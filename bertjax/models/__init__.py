"""BERT as Flax modules."""
