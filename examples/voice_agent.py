"""A voice agent with one tool. It hears 24 kHz 16-bit mono PCM on standard input, and prints its replies.

    arecord -q -t raw -f S16_LE -r 24000 | python examples/voice_agent.py      # A microphone, on Linux.
    sox -qd -t raw -e signed -b 16 -c 1 -r 24000 - | python examples/voice_agent.py
    python examples/voice_agent.py "What is the weather in Lima?" < /dev/null  # A typed question.

It needs the `openai[realtime]` package, and reads OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import base64
import json
import os
import sys
import threading

from openai import OpenAI

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "Look up the weather.", "parameters": CITY}


def get_weather(city):
    return {"Lima": "sunny", "Paris": "rainy"}.get(city, "windy")  # Ask a weather service here.


def send_microphone(connection):
    while sound := sys.stdin.buffer.read(2400):  # 50 ms
        connection.input_audio_buffer.append(audio=base64.b64encode(sound).decode())
    connection.input_audio_buffer.append(audio=base64.b64encode(bytes(48_000)).decode())  # Silence ends the last turn.
    connection.input_audio_buffer.clear()  # Its answer shows that everything has been heard.


def main():
    url, key = os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), os.getenv("OPENAI_API_KEY", "none")
    with OpenAI(base_url=url, api_key=key).realtime.connect(model="gemma") as connection:
        session = {"type": "realtime", "instructions": "Be brief.", "tools": [WEATHER], "temperature": 0}
        connection.session.update(session=session)
        if question := " ".join(sys.argv[1:]):
            content = [{"type": "input_text", "text": question}]
            connection.conversation.item.create(item={"type": "message", "role": "user", "content": content})
            connection.response.create()
        threading.Thread(target=send_microphone, args=[connection], daemon=True).start()

        answering, listening = False, True
        for event in connection:
            if event.type == "error":
                print(event.error.message, file=sys.stderr)
            elif event.type == "input_audio_buffer.cleared":
                listening = False
            elif event.type == "response.created":
                answering = True
            elif event.type == "response.output_text.delta":
                print(event.delta, end="", flush=True)
            elif event.type == "response.output_text.done":
                print()
            elif event.type == "response.done":
                if event.response.status == "failed":
                    print(event.response.status_details.error.message, file=sys.stderr)
                calls = [item for item in event.response.output if item.type == "function_call"]
                for call in calls:
                    result = {"call_id": call.call_id, "output": get_weather(json.loads(call.arguments).get("city"))}
                    connection.conversation.item.create(item={"type": "function_call_output", **result})
                if answering := bool(calls) and event.response.status == "completed":
                    connection.response.create()
            if not (listening or answering):
                break


if __name__ == "__main__":
    main()
