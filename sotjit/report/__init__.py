"""Reports of what the JIT did, as data, as text and as a web page."""
