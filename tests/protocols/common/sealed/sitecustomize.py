"""With this folder on PYTHONPATH, a process may listen, but can neither look a name up nor open a connection."""

import sys

_OUTWARD = ("connect", "sendto", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")


def _refuse(event, arguments):
    if event.startswith("socket.") and event.removeprefix("socket.") in _OUTWARD:
        raise OSError("this process is sealed off from the network")


sys.addaudithook(_refuse)
