"""Keeps Python's garbage collector from walking torch and transformers again and again.

That took a fifth of the time of imports, and an eighth of the time of the tests.
"""

import gc

gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()
