"""The `code` reward: runs the Python in a response against its row's tests."""
