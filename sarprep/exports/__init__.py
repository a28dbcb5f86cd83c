"""Export of a cache in other tools' dataset formats."""
