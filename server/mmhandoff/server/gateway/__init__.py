"""An OpenAI endpoint over the SDK. It keeps nothing between requests, and imports no torch."""
