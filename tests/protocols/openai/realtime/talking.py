"""A session through OpenAI's own client, with every event checked against that client's types."""

import base64
import contextlib
import json

import openai
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.media.makers import tones

EVENTS = TypeAdapter(RealtimeServerEvent)
MANUAL = {"input": {"turn_detection": None}}


def pcm(*pitches, seconds=1.0):
    return (tones(*pitches, seconds=seconds, rate=24000) * 32767).astype("<i2").tobytes()


def typed(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


class Talk:
    def __init__(self, connection):
        self.connection, self.seen = connection, []

    def until(self, type):
        """The next event of this type. An error that was not asked for fails the test."""
        while True:
            event = EVENTS.validate_python(json.loads(self.connection.recv_bytes()))
            self.seen.append(event)
            if event.type == type:
                return event
            assert event.type != "error", event

    def of(self, type):
        return [event for event in self.seen if event.type == type]

    def append(self, data, size=4801):
        for at in range(0, len(data), size):
            self.connection.input_audio_buffer.append(audio=base64.b64encode(data[at : at + size]).decode())

    def add(self, item, **fields):
        self.connection.conversation.item.create(item=item, **fields)
        return self.until("conversation.item.done")

    def respond(self, **response):
        self.connection.response.create(response=response)
        return self.until("response.done").response

    def ask(self, text, **response):
        self.add(typed(text))
        return self.respond(**response)


def said(response):
    assert response.status == "completed", response.status_details
    return response.output[0].content[0].text


@contextlib.contextmanager
def talking(url, query=None, **session):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        options = {"proxy": None}
        with client.realtime.connect(model="any", extra_query=query or {}, websocket_connection_options=options) as c:
            talk = Talk(c)
            kind = talk.until("session.created").session.type
            c.session.update(session={"type": kind, "temperature": 0} | session)
            talk.until("session.updated")
            yield talk
