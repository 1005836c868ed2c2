import base64
import gzip
import io
import ipaddress
import os
import shutil
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, quote_from_bytes

import pytest

from engine import EngineError, InvalidRequest, Media, TooLarge
from engine.media import limits
from engine.media.fetch import Fetcher, is_public
from engine.media.lease import Lease
from engine.media.sources import Sources
from tests.media.makers import noise, saved
from tests.support.server import free_port
from tests.support.waiting import eventually

PHOTO = saved(noise(20, 20), "JPEG")
PHOTO += bytes((1 - len(PHOTO)) % 3)  # So that its base64 ends in padding.
TEXT = base64.b64encode(PHOTO).decode()
SPELLINGS = {
    "bytes": PHOTO,
    "bare": TEXT,
    "wrapped": base64.encodebytes(PHOTO).decode().replace("\n", "\r\n"),
    "unpadded": TEXT.rstrip("="),
    "URL-safe": base64.urlsafe_b64encode(PHOTO).decode(),
    "data URI": f" data:image/png;base64,{TEXT}\n",
    "parameters": f"DATA:video/webm;codecs=vp8,opus;base64,{TEXT}",
    "escaped": f"data:;base64,{quote(TEXT, safe='')}",
    "not base64": f"data:image/jpeg,{quote_from_bytes(PHOTO)}",
}


def read(source, folder=None, private=False):
    with Sources(folder, private).open(Media("image", source, "part 2"), Lease()) as file:
        return file.read()


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("block", [1, 7, 1 << 20])
def test_inline_spellings(name, tmp_path, monkeypatch, block):
    monkeypatch.setattr("engine.media.sources._BLOCK", block)
    assert read(SPELLINGS[name]) == read(SPELLINGS[name], tmp_path) == PHOTO


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("", "empty"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64,a*b", "base64 is not valid"),
        ("data:image/png;base64,\ud800", "base64 is not valid"),
        ("data:image/png", "no comma"),
        ("*" * 5000, "not valid base64"),
        ("s3://bucket/photo.jpg", "not fetched"),
        ("photos/cat.jpg", "Options.media_dir is not set"),
        ("file://[", "local path"),
        ("http://", "name a host"),
        ("http://[", "URL"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_source_names_its_part(source, why):
    with pytest.raises(InvalidRequest, match=f"^part 2: .*{why}") as caught:
        read(source)
    assert caught.value.param == "part 2"


def test_an_oversized_file(monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 10)
    with pytest.raises(TooLarge, match="part 2"):
        read(PHOTO)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "media" / "sub").mkdir(parents=True)
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "other.jpg").write_bytes(PHOTO)
    (tmp_path / "media" / "sub" / "my photo.jpg").write_bytes(PHOTO)
    (tmp_path / "media" / "in.jpg").symlink_to("sub/my photo.jpg")
    (tmp_path / "media" / "out.jpg").symlink_to("../media-private/other.jpg")
    (tmp_path / "media" / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("media")
    os.mkfifo(tmp_path / "media" / "fifo")
    return tmp_path / "link"


def test_paths_inside_the_folder(folder):
    path = folder / "sub" / "my photo.jpg"
    for source in ("sub/my photo.jpg", "in.jpg", str(path), path.as_uri(), str(path.resolve())):
        assert read(source, folder) == PHOTO


def test_everything_else_gets_one_answer(folder):
    outside = folder.parent / "media-private" / "other.jpg"
    messages = set()
    names = ["out.jpg", "../media-private/other.jpg", "missing.jpg", "sub", "loop", "fifo", "a\0b"]
    for source in (*names, str(outside), outside.as_uri()):
        with pytest.raises(InvalidRequest, match=r"inside Options\.media_dir") as caught:
            read(source, folder)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"),
        *("255.255.255.255", "::", "::1", "fe80::1", "fd00::1", "fec0::1", "ff0e::1"),
        *("::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::10.0.0.1", "2002:7f00:1::"),
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(ipaddress.ip_address(address))


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"])
def test_addresses_that_are_public(address):
    assert is_public(ipaddress.ip_address(address))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        route, _, rest = self.path[1:].partition("/")
        try:
            if route == "drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"X-Slow: " if rest == "headers" else b"\r\n"))
                for _ in range(5 if rest == "brief" else 200):
                    self.wfile.write(b"a")
                    time.sleep(0.02)
                return
            status, headers, body = {
                "photo": (200, {"Content-Length": len(PHOTO)}, PHOTO),
                "unsized": (200, {}, PHOTO),
                "gzip": (200, {"Content-Encoding": "gzip"}, gzip.compress(PHOTO + bytes(int(rest.isalpha()) << 20))),
                "short": (200, {"Content-Length": len(PHOTO) + 1}, PHOTO),
                "to": (302, {"Location": rest}, b""),
                "loop": (307, {"Location": "/loop"}, b""),
            }.get(route, (404, {}, b""))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
        except OSError:
            pass  # The client has given up, as it should.

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.seen, server.port = [], server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(url, resolver=lambda host: ["127.0.0.1"], allowed=lambda address: True, **options):
    file = io.BytesIO()
    Fetcher(allowed, resolver, **options).fetch(url, file, Lease())
    return file.getvalue()


def test_private_urls_need_the_setting(site):
    url = f"http://127.0.0.1:{site.port}/photo"
    with pytest.raises(InvalidRequest, match=r"Options\.allow_private_urls"):
        read(url)
    with pytest.raises(InvalidRequest, match="not a public address"):
        fetch(f"http://pictures.test:{site.port}/photo", allowed=is_public)
    assert site.seen == []
    assert read(url, private=True) == PHOTO


def test_the_name_is_resolved_once_and_the_host_header_kept(site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{site.port}")  # It would see a whole URL as the path.
    answers = iter([["127.0.0.1"]])
    assert fetch(f"http://pictures.test:{site.port}/photo", lambda host: next(answers)) == PHOTO
    assert site.seen == [(f"pictures.test:{site.port}", "/photo")]


@pytest.mark.skipif(not shutil.which("openssl"), reason="Install openssl.")
def test_https_checks_the_certificate_against_the_name(site, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a.test -addext subjectAltName=DNS:a.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    site.get_request = lambda: (context.wrap_socket(site.socket.accept()[0], server_side=True), ("client", 0))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert fetch(f"https://a.test:{site.port}/photo") == PHOTO
    with pytest.raises(InvalidRequest, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(f"https://b.test:{site.port}/photo")


def test_each_redirect_is_checked(site):
    verdicts = iter([True, False])  # The first host counts as public, and the second does not.
    with pytest.raises(InvalidRequest, match=r"inner\.test is not a public"):
        fetch(f"http://a.test:{site.port}/to/http://inner.test:{site.port}/photo", allowed=lambda _: next(verdicts))
    assert len(site.seen) == 1


def test_one_refused_address_among_several_refuses_the_host(site):
    verdicts = iter([True, False])
    with pytest.raises(InvalidRequest, match="not a public"):
        fetch(f"http://a.test:{site.port}/photo", lambda host: ["127.0.0.1"] * 2, lambda _: next(verdicts))
    assert site.seen == []


@pytest.mark.parametrize("path", ["to//photo", "unsized", "gzip"])
def test_ordinary_downloads(site, path):
    assert fetch(f"http://a.test:{site.port}/{path}") == PHOTO


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("gone?key=secret", "status 404"),
        ("short", "cannot fetch"),
        ("loop", "more than 5 times"),
        ("to/file:///photo.jpg", "http or https"),
    ],
)
def test_failed_downloads(site, path, why):
    with pytest.raises(InvalidRequest, match=why) as caught:
        fetch(f"http://a.test:{site.port}/{path}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("path", "most"), [("photo", 100), ("unsized", 100), ("gzip/padded", 100_000)])
def test_the_size_limit(site, path, most):
    with pytest.raises(TooLarge):
        fetch(f"http://a.test:{site.port}/{path}", most_bytes=most)


@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_slow_drip_is_cut_off(site, part):
    file = io.BytesIO()
    with pytest.raises(InvalidRequest, match=r"took over 0\.3 seconds"):
        Fetcher(lambda _: True, seconds=0.3).fetch(f"http://127.0.0.1:{site.port}/drip/{part}", file, Lease())
    assert file.tell() < 200


def test_the_time_limit_is_for_all_of_a_requests_urls(site):
    fetcher, lease, url = Fetcher(lambda _: True, seconds=60), Lease(), f"http://127.0.0.1:{site.port}/drip/brief"
    fetcher.fetch(url, io.BytesIO(), lease)
    assert lease.fetch_seconds >= 0.1
    lease.fetch_seconds = 59.95
    with pytest.raises(InvalidRequest, match="downloads took over 60"):
        fetcher.fetch(url, io.BytesIO(), lease)


def test_a_download_stops_when_its_caller_leaves(site):
    lease, file = Lease(), io.BytesIO()
    threading.Thread(target=lambda: eventually(file.tell) and lease.release()).start()
    with pytest.raises(EngineError):
        Fetcher(lambda _: True).fetch(f"http://127.0.0.1:{site.port}/drip/body", file, lease)
    assert file.tell() < 200


def test_dead_hosts():
    def nowhere(host):
        raise OSError

    with pytest.raises(InvalidRequest, match=r"cannot find the host a\.test"):
        fetch("http://a.test/photo", nowhere)
    with pytest.raises(InvalidRequest, match=r"cannot fetch from a\.test"):
        fetch(f"http://a.test:{free_port()}/photo")


def test_a_media_folder_still_confines_a_user_who_may_name_any_path(tmp_path):
    (tmp_path / "inside").mkdir()
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    media = Media("image", str(tmp_path / "photo.jpg"), "part 2")
    with Sources(None, False, allow_any_path=True).open(media, Lease()) as file:
        assert file.read() == PHOTO
    confined = Sources(tmp_path / "inside", False, allow_any_path=True)
    with pytest.raises(InvalidRequest, match="nor a file inside"), confined.open(media, Lease()):
        pass
