"""Training: corpus loading, loss functions and the optimization loop."""
