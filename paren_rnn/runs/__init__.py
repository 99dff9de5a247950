"""What surrounds the training loop: setting a run up, storing it, logging it and finishing it."""
