"""sarnet as an ONNX graph: for `sartrain export`, and for predicting on a CPU without torch."""
