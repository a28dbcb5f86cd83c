"""Dataset discovery, label parsing, split assignment and tiling."""
