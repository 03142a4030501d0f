"""Sentence embeddings in each weight format."""
