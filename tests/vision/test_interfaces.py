"""Images through `Generator`, the commands and each of the server's APIs, and bad ones."""

import base64
import http.server
import json
import struct
import subprocess
import sys
import threading
import zlib

import anthropic
import pytest
from PIL import Image
from typer.testing import CliRunner

import ortgdn
from ortgdn.cli import app
from support.media import data_url, encoded, noise, video_file
from support.memory import needs_proc
from support.serving import Server, serve
from support.vision import IMAGE_PAD, answered, engine_on, user

PNG = encoded(noise(0))
URL = data_url(PNG)
FRAMES = [noise(seed, 64, 64) for seed in range(4)]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}


def shown(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def bomb(side):
    """A PNG's header, which is all that may be read of it."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.fixture(scope="module")
def model(exports):
    return exports("cpu")


@pytest.fixture(scope="module")
def plain(model):
    return engine_on(model, prefix_cache=False)


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture(scope="module")
def host():
    """A web server on loopback. `/to/URL` redirects."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            moved = self.path.startswith("/to/")
            self.send_response(302 if moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(PNG * (9 if self.path == "/large" else 1))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.asked, site.name = [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def refusal(server, *messages, **fields):
    response = server.http.post("/v1/chat/completions", json={"messages": messages, **fields})
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_generator_takes_every_kind_of_source(model, plain, host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(PNG)
    generator = ortgdn.Generator(model, threads=1, kv_tokens=1024)
    expected, options = answered(plain, [user(PNG, "?")]), {"max_new_tokens": 8, "stop_tokens": ()}
    parts = [{"type": "image", "path": str(file)}, {"image": PNG}, shown(f"http://{host.name}/a")]
    for image in (file, noise(0), shown(URL), *parts):
        answer = generator.chat([user(image, "?")], tools=None, temperature=0, **options)
        assert answer.tokens == expected.new_tokens
    prompt = generator.tokenizer.render([user(PNG, "?")])
    [result] = generator.generate(prompt, images=[file], **options).results
    assert result.tokens == expected.new_tokens


def test_generate_shows_images_and_videos(model, plain, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.mkv").write_bytes(video_file(FRAMES, rate=2))
    line = ["generate", model, "--image", tmp_path / "a.png", "--video", tmp_path / "b.mkv"]
    line += [
        "--prompt",
        "<|image_pad|>?",
        "--max-new-tokens",
        "8",
        "--ignore-eos",
        "--threads",
        "1",
        "--json",
    ]
    result = CliRunner().invoke(app, [*map(str, line)], catch_exceptions=False)
    expected = answered(plain, [user(PNG, {"type": "video", "video": FRAMES}, "<|image_pad|>?")])
    assert json.loads(result.stdout)["results"][0]["tokens"] == expected.new_tokens


def test_chat_keeps_its_images_in_the_history(model, tmp_path, monkeypatch, tower_runs):
    scripted = Server(engine_on(model), "")
    monkeypatch.setattr(ortgdn, "Engine", lambda *_, **__: scripted.engine)
    (file := tmp_path / "my photo.png").write_bytes(PNG)
    (tmp_path / "b.png").write_bytes(encoded(noise(1, 64, 64)))
    line = ["chat", str(model), "--image", str(tmp_path / "b.png"), "--max-new-tokens", "2"]
    typed = f"One\n/image '{file}'\nTwo\nThree\n"
    assert CliRunner().invoke(app, line, typed, catch_exceptions=False).exit_code == 0
    assert [picture.grid for picture in scripted.last.pictures.values()] == [(2, 2), (2, 3)]
    assert "<|vision_end|>Two" in scripted.last_prompt()
    assert tower_runs(scripted.engine) == 2
    assert "cannot read" in str(CliRunner().invoke(app, line, "/image gone.png\n").exception)


def test_each_api_shows_images_in_user_and_tool_messages(server, plain, tower_runs):
    other = data_url(noise(1))
    calls = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    chat = [
        user(shown(URL), "Hi"),
        {"role": "assistant", "content": "", "tool_calls": calls},
        user("Got ", shown(other)) | {"role": "tool", "tool_call_id": "c"},
    ]
    expected = answered(plain, chat).tokens
    assert expected.count(IMAGE_PAD) >= 12

    server.streamed_chat(chat, max_tokens=8, n=2, **GREEDY)
    assert server.last.tokens == expected
    tokenized = server.http.post("/tokenize", json={"messages": chat}).json()
    assert tokenized["tokens"] == expected[:-8]

    def image(url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    items = [
        {"role": "user", "content": [image(URL), {"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c"},
    ]
    items[2]["output"] = [{"type": "input_text", "text": "Got "}, image(other)]
    create, options = server.client.responses.create, {"max_output_tokens": 8, **GREEDY}
    response = create(model="m", input=items, **options)
    assert server.last.tokens == expected
    runs = tower_runs(server.engine)
    create(model="m", input="More", previous_response_id=response.id, **options)
    assert (len(server.last.pictures), tower_runs(server.engine)) == (2, runs)

    def block(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source}

    result = {"type": "tool_result", "tool_use_id": "c"}
    messages = [
        user(block(URL), "Hi"),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        user(result | {"content": user("Got ", block(other))["content"]}),
    ]
    with anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0) as client:
        extra = {"ignore_eos": True, "temperature": 0}
        client.messages.create(model="m", messages=messages, max_tokens=8, extra_body=extra)
        counted = client.messages.count_tokens(model="m", messages=messages)
    assert (server.last.tokens, counted.input_tokens) == (expected, len(expected) - 8)


def test_the_server_takes_a_video_file(server, plain):
    url = "data:video/x-matroska;base64," + base64.b64encode(video_file(FRAMES, rate=2)).decode()
    server.chat([user({"type": "video_url", "video_url": {"url": url}})], max_tokens=8, **GREEDY)
    assert server.last.tokens == answered(plain, [user({"type": "video", "video": FRAMES})]).tokens
    assert "user\n<0.2 seconds><|vision_start|><|video_pad|>" in server.last_prompt()


def test_a_twelve_megapixel_photo_fits_the_default_limits(server, model):
    url = data_url(encoded(noise(0, 4032, 3024), "JPEG", quality=60))
    assert len(url) > 4 * 2**20
    assert server.chat([user(shown(url))], max_tokens=1).usage.completion_tokens == 1
    assert [picture.grid for picture in server.last.pictures.values()] == [(39, 52)]
    server.chat([user(shown(url, detail="low"))], max_tokens=1)
    assert [picture.grid for picture in server.last.pictures.values()] == [(13, 18)]
    [uncapped] = engine_on(model, max_pixels=2**24).sight.given("image", [url])
    assert uncapped.tokens == 11844


def test_the_room_for_photos_is_none_for_other_json(server):
    body = b'{"messages": [' + b"{}," * 2**21 + b"{}]}"
    response = server.http.post("/v1/chat/completions", content=body)
    assert (response.status_code, "images aside" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (shown(data_url(PNG[:2000])), "cut off or damaged"),
        (shown(data_url(encoded(noise(0), "JPEG")[:2000])), "cut off or damaged"),
        (shown(data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n")), "not one of JPEG, PNG"),
        (shown("data:image/png;base64,"), "not one of JPEG, PNG"),
        (shown("data:image/png;base64,a*b?"), "not valid base64"),
        (shown("data:image/png,abc"), "not in base64"),
        (shown(URL.partition(",")[2]), "send it as a data URL"),
        (shown(data_url(Image.new("RGB", (1, 300)))), "over 200 times"),
        (shown(data_url(bomb(9000))), "9000x9000 pixels, and the limit is 67,108,864"),
        (shown(data_url(bomb(60000))), "limit of 67,108,864"),
        (shown(5), "of type int"),
        (shown(URL) | {"max_pixels": "a"}, "max_pixels"),
        (shown(URL) | {"resized_width": 64}, "resized_width is not supported"),
        ({"type": "image_url"}, "no URL or data"),
        ({"type": "input_image", "file_id": "f"}, "file_id is not supported"),
        ({"type": "video", "video": []}, "has 0 frames"),
        ({"type": "video", "video": [URL], "fps": 0}, "fps"),
        ({"type": "video_url", "video_url": {"url": URL}}, "not MP4"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_image_gets_a_400_that_names_the_cause(server, part, words):
    assert words in refusal(server, user(part), stream=True)


def test_images_in_the_wrong_place_or_number_are_refused(server):
    for role in ("system", "developer"):
        assert "system message" in refusal(server, user("a"), user(shown(URL)) | {"role": role})
    assert "parts of the content" in refusal(server, user("a") | {"images": [URL]})
    assert "parts of a message" in refusal(server, user("a"), images=[URL])
    assert "image 2: it is damaged" in refusal(server, user(shown(URL), shown(data_url(b"a"))))
    large = shown(data_url(bomb(8000)))
    assert "prompt is too long: 6" in refusal(server, user(large, large, large))
    assert "too much for one prompt" in refusal(server, user(*[large] * 40))
    assert "2048 images" in refusal(server, user(*[shown("data:;base64,")] * 2049))


@needs_proc
def test_a_bomb_is_refused_under_a_memory_cap():
    """It is a whole PNG, of 96 million pixels."""
    script = """
import resource, sys, psutil
from ortgdn.errors import OrtgdnError
from ortgdn.vision.images import Frame
from ortgdn.vision.sources import Reader
cap = psutil.Process().memory_info().vms + 2**26
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    Frame(sys.stdin.buffer.read(), Reader())
except OrtgdnError as error:
    print(error)
"""
    data = encoded(Image.new("1", (12000, 8000)), compress_level=1)
    done = subprocess.run(
        [sys.executable, "-c", script], input=data, capture_output=True, check=True
    )
    assert b"scale it down" in done.stdout


def test_by_default_the_server_reads_no_file_and_fetches_no_url(server, host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(PNG)
    host.asked.clear()
    for source in (str(file), file.as_uri()):
        assert "--media-dir" in refusal(server, user(shown(source)))
    url = f"http://{host.name}/a"
    for part in (shown(url), {"type": "video", "video": [url]}, {"type": "video", "video": url}):
        assert "--media-host" in refusal(server, user(part))
    assert not host.asked


def test_an_operator_may_allow_a_folder_and_hosts(model, host, tmp_path, tower_runs):
    (media := tmp_path / "media").mkdir()
    for file in (media / "a.png", tmp_path / "private.png"):
        file.write_bytes(PNG)
    (media / "link.png").symlink_to(tmp_path / "private.png")
    settings = {"media_dir": media, "media_hosts": [host.name], "max_body_bytes": 4 * len(PNG)}
    base, alias = f"http://{host.name}", f"http://localhost:{host.server_port}"
    with serve(model, settings) as server:
        for source in ("a.png", (media / "a.png").as_uri(), f"{base}/a", f"{base}/to/{base}/a"):
            server.chat([user(shown(source))], max_tokens=1)
        assert tower_runs(server.engine) == 1
        for source, words in {
            **dict.fromkeys(("../private.png", "../gone.png", "link.png"), "not under"),
            (tmp_path / "private.png").as_uri(): "not under",
            "gone.png": "no such file",
            f"{alias}/private": "--media-host",
            f"{base}/to/{alias}/private": "--media-host",
            f"{base}/gone": "404",
            f"{base}/large": "over the limit",
        }.items():
            assert words in refusal(server, user(shown(source))), source
        assert "over the limit" in refusal(server, user(*[shown("a.png")] * 5))
    assert "/private" not in host.asked
