"""What the jobs share: options, worker processes, timing, and tables in docs/."""
