"""The stack of symbolic frames, and the loop that steps through them."""
