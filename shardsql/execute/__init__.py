"""Execute statement plans on the datanodes."""
