"""Write the prompts that the shipped drafters are trained on: public training sets plus generated ones.

    python scripts/make_prompts.py GSM8K.jsonl MBPP.jsonl INSTRUCTIONS.jsonl [longer] > prompts.jsonl

Each input has a `prompt` on every line. The drafter's model card names their sources. With `longer`, it writes another
set, with more conversation and with summaries.
"""

import json
import random
import re
import sys
from pathlib import Path

TOPICS = """renewable energy, the French Revolution, remote work, photosynthesis, machine learning, inflation,
ancient Egypt, black holes, public transport, healthy eating, social media, the water cycle, jazz, vaccines,
electric cars, climate change, the printing press, online privacy, earthquakes, meditation, supply and demand,
the immune system, space exploration, modern art, democracy, recycling, chess, the Roman Empire, genetics,
time management, coral reefs, interest rates, urban gardening, cloud computing, Greek philosophy, sleep,
the Cold War, electric circuits, small businesses, learning a language, evolution, film making, statistics,
bridges, world trade, poetry, chemical reactions, team leadership, volcanoes, encryption""".replace("\n", " ").split(
    ", "
)
PEOPLE = """a detective, a ship's captain, a chef, a history teacher, a robot, a nurse, a football coach, a farmer,
an astronaut, a lawyer, a travel guide, a software engineer, a medieval knight, a journalist, a shop owner,
a physicist, a student, a musician""".replace("\n", " ").split(", ")
PLACES = [
    "Lisbon",
    "Kyoto",
    "Peru",
    "a mountain village",
    "Cairo",
    "an old library",
    "Iceland",
    "a space station",
    "Nairobi",
]
REQUESTS = [
    "Explain {topic} to {person}, with examples.",
    "What are the main advantages and disadvantages of {topic}?",
    "How does {topic} affect everyday life? Give three examples and discuss each.",
    "Compare {topic} with {other}. What do they have in common, and how do they differ?",
    "Write a short article about {topic} for readers in {place}.",
    "Write a story about {person} who arrives in {place} and discovers a secret.",
    "You are {person}. Stay in character and tell me what you think about {topic}.",
    "Imagine that you are {person} in {place}. Describe your day.",
    "Write an email to {person} asking for advice on {topic}. Keep it polite and brief.",
    "Outline a one-hour lesson on {topic}, with goals and activities.",
    "List five common mistakes that people make about {topic}, and correct each.",
    "Describe the key ideas behind {topic} and why they matter.",
    "Write a poem about {place} in the voice of {person}.",
    "I am {person} and I want to get into {topic}. What steps should I take?",
    "Suggest a plan for {a} days in {place} for {person} who likes {topic}.",
    "Solve for x: {a}x + {b} = {c}. Show your steps.",
    "A rectangle is {a} m wide and {b} m long. Find its area and perimeter.",
    "A bag holds {a} red and {b} blue balls. What is the probability of drawing two red ones?",
]
CONVERSATION = [
    "I keep hearing about {topic}, but I do not really get it. Can you talk me through it?",
    "My friend says that {topic} is overrated. How would you answer them?",
    "Can you help me prepare a five-minute talk on {topic} for {person}?",
    "What should I read or try first if I want to understand {topic}?",
    "I have just moved to {place} and feel lonely. What can I do to meet people?",
    "What could {topic} look like in {a}0 years, and why?",
    "Is there a connection between {topic} and {other}? Think it through step by step.",
    "Give me {a} ideas for a project about {topic}, each with a sentence of explanation.",
    "Write a dialogue in which {person} argues with a neighbour about {topic}.",
    "Write a review of a book on {topic} that {person} has written.",
    "I work as {person}. How do I ask for more time off without seeming lazy?",
    "What are the risks of {topic}, and what is being done about them?",
    "Tell me the history of {topic} in a few paragraphs.",
    "Write a letter home from {person} who is spending the winter in {place}.",
    "Which matters more, {topic} or {other}? Give your reasons.",
    "Write questions and answers for a quiz on {topic}.",
]
# After an instruction, each of these leads to another answer.
FURTHER_WISHES = [
    "Answer in detail.",
    "Explain your reasoning step by step.",
    "Answer as {person} would.",
    "Give {a} different answers, and say which is best.",
    "Use an example about {topic}.",
    "This is for {person} in {place}.",
]
SUMMARY_REQUESTS = [
    "Summarise the following text.\n\n{text}",
    "{text}\n\nWhat is this about? Give the main points.",
    "Read these notes and write a short summary of each.\n\n{text}",
    "Rewrite this in simpler words:\n\n{text}",
]
CODE_REQUESTS = [
    "Complete the following Python function:\n```python\n{code}```",
    "Finish this function.\n```python\n{code}```",
    "Implement the function below in Python:\n```python\n{code}```",
    "Fill in the body of this Python code:\n```python\n{code}```",
]
# Names and type hints for each kind of argument.
ARGUMENTS = {
    "string": [("text", "str"), ("s", "str"), ("string", "str"), ("word", "str")],
    "list": [("numbers", "List[int]"), ("lst", "list"), ("arr", "List[int]"), ("values", "List[float]")],
    "number": [("n", "int"), ("x", "int"), ("num", "int"), ("k", "int")],
}
FILLER = {"a", "an", "the", "to", "of", "in", "given", "from", "whether", "is", "for", "and", "or", "that", "by"}


def example_value(kind: str, rng: random.Random) -> str:
    if kind == "string":
        return repr(rng.choice(TOPICS).split()[-1][: rng.randint(2, 9)])
    if kind == "list":
        return str([rng.randint(-3, 20) for _ in range(rng.randint(0, 5))])
    return rng.choice(["True", "False"]) if kind == "bool" else str(rng.randint(0, 40))


def function_stub(task: str, rng: random.Random) -> str:
    """A signature and a docstring for a task in words. The example calls are made up, results too."""
    task = re.sub(r"^Write a (python )?(function|program) (to|that|which) ", "", task.strip(), flags=re.I)
    name = "_".join([word for word in re.findall("[a-z]+", task.lower()) if word not in FILLER][: rng.randint(2, 3)])
    kinds = [kind for kind, sign in (("string", "string|word"), ("list", "list|array|tuple")) if re.search(sign, task)]
    kinds += ["number"] * (not kinds or rng.random() < 0.25)
    result = "bool" if "check" in task else rng.choice([kinds[0], "number"])
    arguments = [rng.choice(ARGUMENTS[kind]) for kind in kinds]
    typed = rng.random() < 0.45
    signature = ", ".join(f"{argument}: {hint}" if typed else argument for argument, hint in arguments)
    returns = f" -> {'bool' if result == 'bool' else ARGUMENTS[result][0][1]}" if typed else ""
    opening = rng.choice(["", "", "Write a function to ", f"You are given a {kinds[0]}. Your task is to "])
    lines = [opening + task if opening else task[0].upper() + task[1:]]
    style = rng.choice([">>> {}\n    {}", ">>> {}\n    {}", "{} == {}", "{} => {}"])
    lines += [] if style.startswith(">") else [rng.choice(["For example:", "Examples:"])]
    for _ in range(rng.randint(1, 3)):
        call = f"{name}({', '.join(example_value(kind, rng) for kind in kinds)})"
        lines.append(style.format(call, example_value(result, rng)))
    imports = "from typing import List\n\n\n" if "List" in signature + returns else ""
    docstring = rng.choice(["", " ", "\n    "]) + "\n    ".join(lines)
    return f'{imports}def {name}({signature}){returns}:\n    """{docstring}\n    """\n'


def general_request(rng: random.Random, requests: list[str] = REQUESTS) -> str:
    topic, other = rng.sample(TOPICS, 2)
    numbers = {name: rng.randint(2, high) for name, high in (("a", 9), ("b", 30), ("c", 99))}
    return rng.choice(requests).format(
        topic=topic, other=other, person=rng.choice(PEOPLE), place=rng.choice(PLACES), **numbers
    )


def short_prompts(maths: list[str], tasks: list[str], instructions: list[str]) -> list[str]:
    rng = random.Random(0)
    prompts = rng.sample([question for question in maths if len(question) < 330], 3000)
    prompts += [text for text in instructions if len(text) < 500]
    prompts += rng.sample(tasks, 150)
    prompts += [rng.choice(CODE_REQUESTS).format(code=function_stub(task, rng)) for task in rng.sample(tasks, 800)]
    prompts += [general_request(rng) for _ in range(640)]
    return prompts


def longer_prompts(maths: list[str], tasks: list[str], instructions: list[str]) -> list[str]:
    rng, passages = random.Random(1), [text.partition("\n")[2] for text in instructions if len(text) > 400]
    texts = [text for text in passages if len(text) > 200] + ["\n".join(rng.sample(maths, 4)) for _ in range(100)]
    brief = [text for text in instructions if len(text) < 300]
    prompts = rng.sample(maths, 1700) + [text for text in instructions if len(text) < 800]
    prompts += [f"{text}\n\n{general_request(rng, FURTHER_WISHES)}" for text in brief * 3]
    prompts += [rng.choice(CODE_REQUESTS).format(code=function_stub(task, rng)) for task in rng.sample(tasks, 900)]
    prompts += [general_request(rng, REQUESTS + CONVERSATION) for _ in range(1300)]
    return prompts + [rng.choice(SUMMARY_REQUESTS).format(text=text[:1500]) for text in texts]


def main() -> None:
    sets = [[json.loads(line)["prompt"] for line in Path(path).read_bytes().splitlines()] for path in sys.argv[1:4]]
    for prompt in dict.fromkeys((longer_prompts if sys.argv[4:] == ["longer"] else short_prompts)(*sets)):
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main()
