"""One shard on one device: configuration, rows, rules, and the plan that pull and push share."""
