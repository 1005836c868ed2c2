"""The chat page: plain files, with no build step."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse
from starlette.types import Scope

from app.manager import ModelManager
from app.protocols.common.errors import route_path

router = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
# Not guessed: Windows takes types from the registry, where .js is often text/plain, and then no module loads.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # The second line of defense: even if a reply did become HTML, it could run nothing and reach no other host.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # After an upgrade, old and new modules must not mix.
}


def asks_for_page(scope: Scope) -> bool:
    """Whether a request is for the page's own files, which the guards let anybody have."""
    path = route_path(scope)
    return scope["method"] in ("GET", "HEAD") and (path == "/" or path.startswith("/static/"))


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> FileResponse:
    return await static("index.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[name], media_type=_TYPES.get(_FILES[name].suffix), headers=_HEADERS)


@router.get("/web/config")
async def config(request: Request, model: str = "") -> dict[str, object]:
    """What the page may offer. It is behind the key, which is how the page learns that one is needed."""
    models: ModelManager = request.app.state.models
    served = models.names.named(model) or models.main
    info = await served.traits()
    return {
        "model": info.name,
        "models": [each.name for each in models.all],
        "device": served.info.components["decoder"].device if served.engine and served.info else None,
        "modalities": sorted(info.modalities),
        "context": info.context,
        "can_think": info.thinking,
        "thinks": info.thinking and served.options.thinking,
        "defaults": {name: getattr(info.defaults, name) for name in ("temperature", "top_p", "top_k")},
        "max_body_bytes": int(request.app.state.settings.max_body_mb * 2**20),
    }
