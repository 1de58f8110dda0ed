"""The worker: the only code that runs torch. It needs numpy, and runs on Python 3.8."""
