"""The primitives that ops are lowered to, with their gradients and passes. They know no target."""
