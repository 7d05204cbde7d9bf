# It needs Node, so it runs only when it is named, as `make test-node` does.
collect_ignore = ["test_client.py"]
