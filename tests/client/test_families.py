"""Each family on the stand-in for trtllm-serve, which gives all of them the same name."""

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.client.stand_in import StandIn
from visualgen.cli import app
from visualgen.dataset.stored import read_set
from visualgen.notebook.form_code import as_curl
from visualgen.notebook.form_requests import FormRequest


def sent_extras(server):
    return [fields.get("extra_params") for _, fields in server.seen]


@pytest.mark.parametrize("family", ["flux", "qwen-image"])
def test_output_type_is_sent_until_it_is_refused(family):
    with StandIn(family=family) as server:
        client = vg.Client(server.url)
        assert client.image("a car").pixels.shape == client.image("a car").pixels.shape == (32, 48, 3)
    assert sent_extras(server) == [{"output_type": "image"}, None, None]


def test_cosmos3_always_gets_it_even_when_another_key_is_refused():
    with StandIn() as server:
        client = vg.Client(server.url)
        with pytest.raises(vg.RequestError, match=r"(?s)\['typo'\]. Supported: .*'output_type'"):
            client.image("a car", extra_params={"typo": 1})
        client.image("a car")
    assert [extras["output_type"] for extras in sent_extras(server)] == ["image", "image"]


def test_the_callers_own_keys_are_not_dropped_with_it():
    with StandIn(family="flux") as server, pytest.raises(vg.RequestError, match=r"extra_params \['flow_shift'\]"):
        vg.Client(server.url).image("a car", extra_params={"flow_shift": 3.0})


def test_a_client_recovers_when_its_server_changes_to_cosmos3():
    with StandIn(family="flux") as server:
        client = vg.Client(server.url)
        client.image("a car")
        server.family = "cosmos3"
        with pytest.raises(vg.GenerationError):
            client.image("a car")
        assert client.image("a car").format == "png"


def test_wan_makes_clips_and_says_that_it_may_make_no_stills():
    with StandIn(family="wan") as server:
        client = vg.Client(server.url)
        extras = {"output_type": "video", "guidance_scale_2": 3.0}
        assert client.video("a car", extra_params=extras).data == client.submit("a car").result().data
        assert sent_extras(server) == [{"guidance_scale_2": 3.0}, None]
        with pytest.raises(vg.GenerationError, match="its model makes no stills"):
            client.image("a car")


@pytest.mark.parametrize(("family", "format"), [("flux", "png"), ("wan", "mp4"), ("cosmos3", "png")])
def test_generate_and_a_batch_work_with_each_family(family, format, tmp_path):
    output = tmp_path / f"car.{format}"
    with StandIn(family=family) as server:
        result = CliRunner().invoke(app, ["generate", "a car", "--url", server.url, "-o", str(output)])
        vg.batch([{"prompt": "a car", "format": format}], tmp_path / "set", url=server.url)
    assert result.exit_code == 0 and output.exists(), result.output
    assert [entry.status for entry in read_set(tmp_path / "set")] == ["done"]


def test_the_playgrounds_curl_can_leave_it_out():
    request = FormRequest("a car", 0, "image")
    assert "output_type" in as_curl("http://gpu-box:8000", request, keyed=False)
    assert "output_type" not in as_curl("http://gpu-box:8000", request, keyed=False, output_type=False)
