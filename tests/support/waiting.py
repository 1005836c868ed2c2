import time


def eventually(read, seconds=120):
    """The first true value that `read` gives."""
    deadline = time.monotonic() + seconds
    while not (value := read()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
