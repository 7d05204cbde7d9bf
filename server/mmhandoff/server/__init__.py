"""The encoder, prefill and HTTP services. The CLI runs them; nothing here is public."""
