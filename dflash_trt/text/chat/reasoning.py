"""Telling a thinking model's reasoning from its answer, as the text streams, where Transformers has no parser."""

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    def __init__(self, prompt_ending: str) -> None:
        """Some templates open the reasoning themselves, at the end of the prompt."""
        self._state = "reasoning" if prompt_ending.rstrip().endswith(OPEN) else "undecided"
        self._held = ""
        self._after_tag = self._state == "reasoning"

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """The (reasoning, answer) that are now certain. However the text is cut, they join to the same."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "undecided":
            start = text.lstrip()
            if start.startswith(OPEN):
                self._state, self._after_tag, text = "reasoning", True, start[len(OPEN) :]
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "reasoning":
            reasoning, closed, text = self._trimmed(text).partition(CLOSE)
            if closed:
                self._state, self._after_tag = "answer", True
            elif not last:
                partial = max(n for n in range(len(CLOSE)) if reasoning.endswith(CLOSE[:n]))
                reasoning, self._held = reasoning[: len(reasoning) - partial], reasoning[len(reasoning) - partial :]
        return reasoning, self._trimmed(text) if self._state == "answer" else ""

    def _trimmed(self, text: str) -> str:
        """The blank lines that follow a tag belong to it."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
