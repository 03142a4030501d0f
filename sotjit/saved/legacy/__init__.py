"""Old programs (`.pdmodel`), read as Paddle's old executor runs them."""
