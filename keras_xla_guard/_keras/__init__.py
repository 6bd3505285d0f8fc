"""Keras's loops: where batches come from, which hooks run, and how long a job is.

Keras's own method still checks the arguments, counts epochs and writes the history, so all of that
is as in whichever release is installed. It gets its batches, its steps and its hooks from here.
What differs between releases, and every private name, is in `_compat`.
"""
