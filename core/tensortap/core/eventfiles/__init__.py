"""TensorFlow's event files, which TensorBoard reads and smdebug kept its tensors in, without protobuf."""
