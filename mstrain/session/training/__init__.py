"""What `compile` sets up: the training state, and the steps that change it."""
