"""The filter features of the MFT paper."""
