"""This folder is put on the PYTHONPATH of the processes that a script starts."""
