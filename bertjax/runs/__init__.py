"""Run directories and saved models: writing, loading, and initializing from them."""
