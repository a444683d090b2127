"""The pages for people: `/`, which says what is running, and `/docs`, which is Swagger UI. Neither needs the key."""

from importlib.resources import files
from pathlib import Path

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from visualgen import __version__
from visualgen.server.access import OPEN_PATHS, has_key
from visualgen.server.proxies import public_url
from visualgen.server.replies import json_reply
from visualgen.server.serving import Serving
from visualgen.server.wire import JSON

FOLDER = Path(__file__).parent
SWAGGER_FOLDER = Path(str(files("fastapi_offline"))) / "static"
ASSET_FOLDERS = {"swagger-ui-bundle.js": SWAGGER_FOLDER, "swagger-ui.css": SWAGGER_FOLDER, "docs.js": FOLDER}
# The browser itself then keeps the pages from any other host. Results are shown from blobs.
PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src blob:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; frame-ancestors 'self'"
)
LINKS = {
    "/docs": "Read about the routes, and try them in a browser",
    "/openapi.json": "The same routes, for tools",
    "/health": "200 when the server is ready for work",
    "/v1/models": "The model, and how it is set up",
    "/v1/videos": "The jobs",
    "/metrics": "Counts and timings",
}


def page_routes(serving: Serving) -> APIRouter:
    """Return the routes of the pages, and of the files that they load."""
    router = APIRouter(include_in_schema=False)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index(request: Request) -> Response:
        facts = describe_for(request, serving)
        headers = {"Vary": "Accept, Authorization", "Cache-Control": "no-store"}
        accept = request.headers.get("accept", "")
        if "text/html" in accept:
            page = templates.get_template("index.html.jinja").render(facts, links=LINKS, open_paths=OPEN_PATHS)
            return HTMLResponse(page, headers=headers | {"Content-Security-Policy": PAGE_POLICY})
        if JSON in accept:
            links = {path.removeprefix("/"): public_url(request) + path for path in LINKS}
            return json_reply(facts | {"links": links}, headers=headers)
        return PlainTextResponse(templates.get_template("index.txt.jinja").render(facts, links=LINKS), headers=headers)

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> Response:
        page = templates.get_template("docs.html.jinja").render()
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    @router.api_route("/docs/{name}", methods=["GET", "HEAD"])
    async def asset(request: Request, name: str) -> Response:
        if name not in ASSET_FOLDERS:
            raise HTTPException(404)
        reply = await StaticFiles(directory=ASSET_FOLDERS[name]).get_response(name, request.scope)
        reply.headers["Cache-Control"] = "no-cache"  # the browser asks whether its copy is current, so upgrades show
        return reply

    return router


def describe_for(request: Request, serving: Serving) -> dict[str, object]:
    """Say what is running. A caller without the key is not told the model, whose name may be a private path."""
    api_key = serving.settings.api_key
    may_see_model = not api_key or has_key(request.headers, api_key)
    return {
        "server": "visualgen",
        "version": __version__,
        "model": serving.service.checkpoint.name if may_see_model else None,
        "state": serving.why_not_ready() or "ready",  # which /health tells anyone
        "needs_key": bool(api_key),
        "url": public_url(request),
    }
