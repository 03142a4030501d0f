"""The symbolic interpreter: its frames, and the eval loop that runs them."""
