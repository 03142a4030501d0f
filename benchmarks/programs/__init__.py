"""Small programs from many fields, none of which knows of sotjit."""
