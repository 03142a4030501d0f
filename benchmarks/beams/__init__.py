"""Beam search with GPT-2 and T5-small."""
