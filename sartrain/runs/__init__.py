"""Run directories: the record, checkpoints, provenance and plug-ins."""
