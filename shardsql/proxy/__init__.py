"""The MySQL protocol proxy. It is a client of the session, and does no routing or merging itself."""
