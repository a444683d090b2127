"""`/`, `/docs`, the examples in the OpenAPI document, and the route for one model."""

import re
from types import SimpleNamespace
from urllib.parse import urljoin

import jsonschema
import openai
import pytest
import requests
from fastapi import FastAPI
from fastapi.testclient import TestClient

import visualgen as vg
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service
from visualgen.server.openapi import can_make, example_request
from visualgen.server.routes import model_routes
from visualgen.server.wire import JSON, MULTIPART, ImageBody, VideoBody, make_plan, validate


def test_the_root_says_what_is_running_and_its_links_work(server):
    text = server.get("/")
    assert text.headers["content-type"].startswith("text/plain") and f"visualgen {vg.__version__}" in text.text
    assert re.search(r"Model: +pocket\nState: +ready", text.text)
    facts = server.get("/", headers={"Accept": JSON}).json()
    assert (facts["model"], facts["state"], facts["url"]) == ("pocket", "ready", server.url)
    page = server.get("/", headers={"Accept": "text/html,*/*"}).text
    links = [urljoin(f"{server.url}/", link) for link in re.findall(r'<a href="(.+?)"', page)]
    assert links == list(facts["links"].values()) and f"{server.url}/docs" in links
    assert all(link in text.text and requests.get(link).ok for link in links)


def test_docs_loads_its_files_from_the_server_and_no_other_file_is_served(server):
    links = re.findall(r'(?:src|href)="(docs/.+?)"', server.get("/docs").text)
    assert len(links) == 3
    for link in links:
        reply = server.get(f"/{link}")
        assert reply.ok and re.match("text/(css|javascript)", reply.headers["content-type"])
        assert server.get(f"/{link}", headers={"If-None-Match": reply.headers["etag"]}).status_code == 304
    assert {server.get(f"/docs/{name}").status_code for name in ("__init__.py", "..%2Faccess.py")} == {404}


def test_each_example_fits_its_schema_and_is_accepted(server):
    document = server.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in document["paths"].items() if "post" in methods}
    assert len(posts) == 6
    for path, operation in posts.items():
        content = operation["requestBody"]["content"]
        example = content[JSON]["example"]
        jsonschema.validate(example, content[JSON]["schema"] | {"components": document["components"]})
        check = f"{server.url}/v1/check/{'image' if 'image' in path else 'video'}"
        assert requests.post(check, json=example).json() == {"warnings": []}
        if MULTIPART in content:  # Swagger UI makes up a value for any other field
            parts = content[MULTIPART]["schema"]["properties"]
            for name, part in parts.items():
                assert part.get("default") is not None or "examples" in part or part["format"] == "binary", name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FLUX.1-dev", "Wan2.1-I2V", "policy"])
def test_the_examples_suit_models_that_refuse_a_bare_prompt(request, name):
    folder = request.getfixturevalue("omni")[name] if name == "policy" else request.getfixturevalue("family")(name)
    service = open_service(folder, None, "cpu", make_policy("off", None, False))
    outcomes = []
    for kind in (ImageBody, VideoBody):
        body = validate(kind, example_request(kind, service.checkpoint))
        outcomes.append(can_make(kind, service.checkpoint))
        if outcomes[-1]:
            make_plan(body, service)
        else:
            with pytest.raises(vg.RequestError, match="does only"):
                make_plan(body, service)
    assert outcomes == ["FLUX" in name, "FLUX" not in name]


def test_the_sdk_retrieves_the_model(server):
    models = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").models
    assert [models.retrieve("pocket")] == models.list().data
    assert server.get("/v1/models/").json() == server.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError, match="'nvidia/pocket' not found: this server runs pocket"):
        models.retrieve("nvidia/pocket")


@pytest.mark.parametrize("name", ["nvidia/Cosmos3-Nano", "/models/my cosmos"])
def test_a_models_name_may_have_slashes(name):
    service = SimpleNamespace(checkpoint=SimpleNamespace(name=name), runtime=dict)
    app = FastAPI()
    app.include_router(model_routes(SimpleNamespace(service=service, supervisor=SimpleNamespace(fingerprint=None))))
    client = TestClient(app)
    sdk = openai.OpenAI(base_url="http://testserver/v1", api_key="unused", http_client=client)
    assert sdk.models.retrieve(name).id == name
    assert client.get(f"/v1/models/{name.lstrip('/')}").json()["id"] == name
