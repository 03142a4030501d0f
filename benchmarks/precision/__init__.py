"""Speed, memory and error in each precision."""
