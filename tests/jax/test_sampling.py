"""JAX runs Python at each garbage collection, which lets other threads run while the profiler reads their frames."""

import gc
import linecache
import sys
import threading

import pytest

from tensortap.injector.profiling.frames import stack_of


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Making a frame no longer starts a collection.")
def test_no_collection_starts_while_the_stack_of_another_thread_is_read():
    arrived = threading.Event()
    released = threading.Event()
    interrupted = []

    def descend(depth):
        if depth:
            return descend(depth - 1)
        arrived.set()
        return released.wait(60)

    def note_collection(*_):
        caller = sys._getframe(1)
        if caller.f_code is stack_of.__code__ and "list(" in linecache.getline(
            stack_of.__code__.co_filename, caller.f_lineno
        ):
            interrupted.append(caller.f_lineno)

    thread = threading.Thread(target=descend, args=(100,))
    thread.start()
    arrived.wait(60)
    thresholds = gc.get_threshold()
    gc.callbacks.append(note_collection)
    gc.set_threshold(10, 10**6)
    try:
        stack, _ = stack_of(thread.ident)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note_collection)
        released.set()
        thread.join()
    assert [frame.function for frame in stack].count("descend") == 101
    assert interrupted == []
    assert gc.isenabled()
