"""What the pocket model knows how to answer, in forms that several protocols' tests share."""

import base64
import io
import json

from PIL import Image

from tests.support.paths import POCKET

SUM = "What is 3 plus 4?"
COLOR = "What color is this?"
WEATHER = "What is the weather in Lima?"
TWO_CITIES = "What is the weather in Tokyo and Paris?"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Look up the weather.", "parameters": CITY}
TOOL = {"type": "function", "function": FUNCTION}
VERDICT = {
    "type": "object",
    "properties": {"verdict": {"enum": ["yes", "no"]}},
    "required": ["verdict"],
    "additionalProperties": False,
}
VERDICTS = [{"verdict": "yes"}, {"verdict": "no"}]


def encoded(name):
    return base64.b64encode((POCKET / "media" / name).read_bytes()).decode()


RED, BLUE, TONES = encoded("red-top.png"), encoded("blue-left.png"), encoded("low-high.wav")
RED_URI = f"data:image/png;base64,{RED}"


def video(*colors):
    """An animated GIF, one second of each color."""
    first, *rest = (Image.new("RGB", (96, 96), color) for color in colors)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000)
    return base64.b64encode(file.getvalue()).decode()


def user(content):
    return [{"role": "user", "content": content}]


def turn(text):
    """A raw prompt."""
    return f"<|turn>user\n{text}<turn|>\n<|turn>model\n"


def events(response):
    """The JSON objects of a whole SSE or NDJSON body."""
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    return [json.loads(line) for line in lines if line.startswith("{")]
