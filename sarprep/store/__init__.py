"""The cache's storage format. No other package depends on its layout."""
