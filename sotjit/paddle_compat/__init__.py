"""The only package that names a private part of Paddle, or patches it."""
