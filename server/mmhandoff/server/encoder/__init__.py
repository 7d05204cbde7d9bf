"""The encoder service: chats and media in, handoffs under lease out."""
