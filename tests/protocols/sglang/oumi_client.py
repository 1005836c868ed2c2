"""Runs in Oumi's own environment: `python oumi_client.py URL MODEL CASES` prints each case's answer, as JSON."""

import json
import sys

from oumi.core.configs import GenerationParams, GuidedDecodingParams, ModelParams, RemoteParams
from oumi.core.types.conversation import ContentItem, Conversation, Message, Role, Type
from oumi.inference import SGLangInferenceEngine


def answer(url, model, text, image=None, guide=None, **settings):
    generation = GenerationParams(guided_decoding=guide and GuidedDecodingParams(**guide), temperature=0, **settings)
    engine = SGLangInferenceEngine(
        ModelParams(model_name=model), remote_params=RemoteParams(api_url=url), generation_params=generation
    )
    if image:
        text = [ContentItem(type=Type.IMAGE_PATH, content=image), ContentItem(type=Type.TEXT, content=text)]
    [conversation] = engine.infer([Conversation(messages=[Message(role=Role.USER, content=text)])])
    return {"text": conversation.messages[-1].content, "finish_reason": conversation.metadata["finish_reason"]}


if __name__ == "__main__":
    url, model, cases = sys.argv[1:]
    print("\n" + json.dumps({name: answer(url, model, **case) for name, case in json.loads(cases).items()}))
