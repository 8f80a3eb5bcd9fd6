"""The data pipeline: text files to token stores, and token stores to batches."""
