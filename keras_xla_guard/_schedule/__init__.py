"""Every decision about how steps run. It sees only numbers: no TensorFlow, clock or thread."""
