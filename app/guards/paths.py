"""Which requests ask only for the chat page's own files."""

from starlette.types import Scope


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without uvicorn's --root-path."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def asks_for_page(scope: Scope) -> bool:
    path = route_path(scope)
    return scope["method"] in ("GET", "HEAD") and (path == "/" or path.startswith("/static/"))
