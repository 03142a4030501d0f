"""PaddleOCR and RapidOCR on whole pages."""
