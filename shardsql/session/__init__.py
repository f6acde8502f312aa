"""The logical connection: its statement loop and retries."""
