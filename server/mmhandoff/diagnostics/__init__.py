"""What `inspect`, `diff`, `check` and `conformance` find out. They are shown by `cli`."""
