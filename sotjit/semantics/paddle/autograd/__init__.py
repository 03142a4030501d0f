"""Traces training code: backward passes, `.grad`, `PyLayer`, `recompute` and optimizers."""
