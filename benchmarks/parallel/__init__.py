"""Training steps under `DataParallel`."""
