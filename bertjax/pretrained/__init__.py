"""Import and export of pre-trained checkpoints."""
