"""What the vLLM and SGLang adapters have in common. Nothing here imports an engine."""
