"""What an executor runs, on a GPU or on the CPU."""
