"""Both ends of each way to move rows, their memory, and the reader. Nothing here is public."""
