"""Stream one answer from `dflash-trt serve` or from Dynamo's frontend.

python runtime/client.py "Why is the sky blue?" [http://127.0.0.1:8000/v1]
"""

import os
import sys

from openai import OpenAI


def main(question: str, base_url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key=os.environ.get("DFLASH_TRT_API_KEY", "none"))
    model = client.models.list().data[0].id
    messages = [{"role": "user", "content": question}]
    for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=256, stream=True):
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
