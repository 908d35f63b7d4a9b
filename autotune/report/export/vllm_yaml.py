"""A file for `vllm serve --config`."""

import re
from collections import Counter
from itertools import chain

import yaml

from autotune.engine.command import Value, parse_value
from autotune.report.export.recommendation import Recommendation


def render(chosen: Recommendation) -> str:
    command = chosen.command
    uses = Counter(flag.subject for flag in command.flags)
    content: dict[str, Value | list[str]] = {"model": command.model}
    outside: list[str] = []
    for flag in command.flags:
        # The file can hold no variable, no key twice, and no value that vLLM would take for a flag.
        if uses[flag.subject] > 1 or any(command.secret_in(each) or re.match(r"-\D", each) for each in flag.values):
            outside += flag.words
        elif len(flag.values) > 1:
            content[flag.name] = list(flag.values)
        else:
            # vLLM drops `key: false`, so a flag that is off is written `no-key: true`.
            content[flag.name] = _scalar(flag.values[0]) if flag.values else True
    variables = [f"{name}={command.quote([value])}" for name, value in command.outer_env.items()]
    words = [command.executable, "serve", "--config", "serve.yaml"]
    if container := command.container:
        words = [*chain(*command.run_phrases), "-v", "./serve.yaml:/serve.yaml:ro", container.image, *container.entry]
        words += ["--config", "/serve.yaml"]
    start = " ".join([*variables, command.quote([*words, *outside])])
    header = chosen.comments("Save this as serve.yaml, and start it with:", f"  {start}")
    return header + yaml.safe_dump(content, sort_keys=False, width=10_000)


def _scalar(text: str) -> Value:
    value = parse_value(text)
    return value if str(value) == text else text
