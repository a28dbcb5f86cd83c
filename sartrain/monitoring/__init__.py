"""`sartrain predict`: batches of scenes, AIS matching, fixed structures, output files and the review report."""
