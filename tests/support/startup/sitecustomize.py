"""Makes the garbage collector rare in every Python process of the tests, which start hundreds.

Importing torch, Ray and MLflow and exiting then takes 3.5 s of CPU in place of 5.7. test_installed.py runs without it.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
