"""The `keras-xla-guard` command. TensorFlow is imported only once it is needed."""
