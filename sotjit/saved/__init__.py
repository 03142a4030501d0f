"""The second front end: Paddle's static programs, from files or from memory."""
