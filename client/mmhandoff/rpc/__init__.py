"""What all gRPC peers share: addresses, channels, credentials, metadata and statuses."""
