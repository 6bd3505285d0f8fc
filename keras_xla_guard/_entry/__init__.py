"""The public functions and classes: thin adapters over one hooked `tf.function`."""
