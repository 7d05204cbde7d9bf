"""What a model is, for every back end: its checkpoint, identity, family, prompt and layout."""
