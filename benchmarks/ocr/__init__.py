"""The PP-OCRv4 models on several engines."""
