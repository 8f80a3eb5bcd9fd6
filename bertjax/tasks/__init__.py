"""Training tasks: the data, head, losses and metrics of each objective."""
