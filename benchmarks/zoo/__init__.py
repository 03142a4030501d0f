"""Models from other libraries beside Paddle's SOT."""
