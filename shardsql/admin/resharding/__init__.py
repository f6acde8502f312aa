"""Plan and apply changes to the datanodes, rules and table layouts."""
