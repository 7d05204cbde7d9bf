"""What the engines' adapters have in common. Nothing here imports an engine."""
