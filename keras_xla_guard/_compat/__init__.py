"""The only modules that touch private TensorFlow and Keras names."""
