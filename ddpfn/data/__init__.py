"""Global batches and each rank's slice of them."""
