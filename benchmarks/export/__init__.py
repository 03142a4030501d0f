"""Exported models beside ONNX Runtime and the JIT, from the start of a process."""
