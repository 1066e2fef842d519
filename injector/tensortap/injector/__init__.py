"""Code that runs inside the training process. Importing this package imports nothing else."""
