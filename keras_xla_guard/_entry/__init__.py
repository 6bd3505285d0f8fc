"""The public functions and classes: thin adapters over one supervised `tf.function`."""
