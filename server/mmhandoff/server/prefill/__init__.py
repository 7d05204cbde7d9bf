"""The prefill service: handoffs in, tokens out."""
