"""What steers a trace: why it stops, which code it leaves alone, and how it marks nodes."""
