"""The public functions, and their torch ops."""
