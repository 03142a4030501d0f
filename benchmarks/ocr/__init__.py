"""The models of PaddleOCR on several engines."""
