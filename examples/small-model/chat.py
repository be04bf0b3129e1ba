"""Ask the model a question, and print its answer as it comes."""

import os
import sys

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("DSTACK_URL", "http://127.0.0.1:3000") + "/proxy/models/main/",
    api_key=os.environ["DSTACK_TOKEN"],
)
chunks = client.chat.completions.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    messages=[{"role": "user", "content": " ".join(sys.argv[1:]) or "What is the capital of France?"}],
    max_tokens=100,
    stream=True,
)
for chunk in chunks:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
print()
