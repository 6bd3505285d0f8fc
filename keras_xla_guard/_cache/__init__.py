"""The folder of `enable_cache`, and the machine code in it. It needs no TensorFlow."""
