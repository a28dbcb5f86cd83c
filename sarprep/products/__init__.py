"""SAR product types, and the discovery of products in a directory."""
