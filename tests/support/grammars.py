"""Grammars that have ended a server, or that drafts have broken."""

BIG = " | ".join(f'"w{index}"' for index in range(2100))  # more alternatives than the parser takes at one place
TRAP_FOR_DRAFTS = f'start: ("x" | /[^x]/ big)*\nbig: {BIG}'
TOKEN_IDS = [254, 179, 244, 119, 246, 3, 142, 207, 107]
BY_TOKEN_ID = "start: " + " ".join(f"<[{token}]>" for token in TOKEN_IDS)


def chain_of_arrays(length, anchored=False):
    def link(index):
        reference = f"#d{index + 1}" if anchored else f"#/$defs/d{index + 1}"
        return {"type": "array", "items": {"$ref": reference}} if index < length else {"type": "integer"}

    definitions = {f"d{i}": link(i) | ({"$anchor": f"d{i}"} if anchored else {}) for i in range(length + 1)}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


def chain_of_rules(length, name="r", form='"a" {}'):
    rules = [f"{name}{index}: {form.format(f'{name}{index + 1}')}" for index in range(length)]
    return "\n".join([f"start: {name}0", *rules, f'{name}{length}: "b"'])


def slow_gbnf(rules=20_000):
    """Turning it into Lark reads all its rules once for each link of its chain."""
    chain = [f'r{index} ::= "a" r{index + 1}' for index in range(1000)]
    return "\n".join(["root ::= r0", *chain, 'r1000 ::= "b"', *(f'w{index} ::= "c" r0' for index in range(rules))])
