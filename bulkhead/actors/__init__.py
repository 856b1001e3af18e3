"""The processes of a server, and the mailbox through which they talk."""
