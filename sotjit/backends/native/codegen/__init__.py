"""Turns scheduled launches into an executable: the code of loops, descriptors and addresses."""
