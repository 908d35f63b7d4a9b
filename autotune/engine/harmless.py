"""Which values may be stored and shown. A list of secret names would always miss one, so this lists the opposite."""

import json
import re
from collections.abc import Iterator

from autotune.engine.command import is_variable
from autotune.engine.credentials import SWITCH, is_secret, snake_case

_NEVER_SECRET = re.compile(
    rf".{{0,3}}|{SWITCH.pattern}|-?\d{{1,5}}(\.\d{{1,6}})?(e-?\d\d?|[kmgt]i?b?)?|\d{{1,3}}([,-]\d{{1,3}})+"
    r"|auto|all|none|null|unset|default|cpu|cuda|trace|debug|info|warn|warning|error|critical",
    re.IGNORECASE,
)
# What is tuned is one of a few choices, which are named in one case.
_SYLLABLE = r"([a-z]{1,16}\d{0,3}|[a-z\d]{1,6})"
_LOWER_CASE = rf"{_SYLLABLE}([-_. ]{_SYLLABLE}){{0,4}}"
_CHOICE = re.compile(f"{_LOWER_CASE}|{_LOWER_CASE.replace('a-z', 'A-Z')}")

_NUMBER = r"-?[\d.]+(e[-+]?\d+)?[kKmMgGtT]?i?[bB]?"
_WORDS = r"[\w.,:;=^+|*(){}\[\] -]{1,200}"
_PATHS = r"(?!.*://)[^=?;\n]+"
_HOST = r"([\w.*-]+|\[[\da-f:]+\]|[\da-f]*:[\da-f:]+)(:\d{1,5})?"
_ADDRESS = rf"([a-z][a-z\d+]*://)?{_HOST}(/[a-z_-]{{0,20}}\d?)*"

_LIBRARY = (
    r"(VLLM|NCCL|RCCL|GLOO|UCX|NIXL|NVSHMEM|FI|(PY)?TORCH[A-Z]*|TRITON|FLASHINFER|FLASH_ATTENTION|CUDA|CUBLAS|CUDNN"
    r"|NVIDIA|HIP|HSA|ROCM|ROCR|OMP|KMP|MKL|ONEDNN|HF|HUGGINGFACE|TRANSFORMERS|TIKTOKEN|LMCACHE|RAY|XDG)_(\w+_)?"
)
# Each pattern of names, with the shape that their values have.
_VARIABLES = {
    rf"{_LIBRARY}\w+": _NUMBER,
    rf"{_LIBRARY}(BACKEND|METHOD|LEVEL|MODE|D?TYPE|LAYOUT|FORMAT|PRECISION|QUANTIZATION|DEVICE|ORDER|LOADING|BIND"
    r"|CONF|CONFIG|LIST|ARCHS?|VERSION|PLUGINS|KERNELS|IFNAME|HCA|DEBUG|SUBSYS|ALGO|PROTO|NET|TLS|PROVIDER|ISA|LOGS"
    r"|CAPABILITIES|AFFINITY|PLACES|POLICY|SCHEDULE|PATTERN|STRATEGY|VERBOSITY)": _WORDS,
    r"TZ|LANG|LC_[A-Z]+": r"[\w./+-]{1,32}",
    rf"{_LIBRARY}DEVICES": r"[\w,:/ -]+",
    rf"{_LIBRARY}(PATH|DIR|HOME|ROOT|CACHE|FILE|BASE)|(PYTHON|LD_LIBRARY_|LIBRARY_|C)?PATH|LD_PRELOAD|CC|CXX": _PATHS,
    r"(\w+_)?(PATH|DIR|HOME|ROOT|CACHE|FILE|CONFIG|BUNDLE)|TMPDIR": rf"(\.{{0,2}}|~)/({_PATHS})?",
    rf"{_LIBRARY}(IP|HOST|ADDR|ADDRESS|ENDPOINT|URL)|MASTER_ADDR|OTEL_\w+_ENDPOINT|(?i:(https?|all)_proxy)": _ADDRESS,
    r"(?i:no_proxy)": r"[\w.*:\[\]/, -]+",
}
# The same for the keys in a flag's JSON.
_KEYS = {
    r"(\w+_)?(model|tokenizer|revision|path|dir|name|module|cls|class|architectures?|connector|ops|pattern)": _PATHS,
    r"(\w+_)?(method|backend|mode|level|d?types?|role|device|quantization|format|policy|strategy|parser|effort|algo"
    r"|scheme|layout|publisher|topic|act|activation|implementation|tree|sizes?)": _WORDS,
    r"(\w+_)?(token|str|stop)": r"(?s:.{1,40})",
    r"(\w+_)?(ip|host|address|endpoint|url)": _ADDRESS,
}
# The JSON of these describes the model or its kernels. Others pass theirs on to connectors, loaders and plugins.
_OF_THE_MODEL = re.compile(r"hf-overrides|(speculative|compilation|attention|kernel|override-generation)-config|mm-.*")


def is_harmless_variable(name: str, value: str) -> bool:
    return not is_secret(name, value) and _is_known(name, value, _VARIABLES)


def is_harmless_flag(name: str, value: str) -> bool:
    """A flag's own value is vLLM's business, and harmless unless it is a credential. Its JSON may hold anything."""
    return not is_secret(name, value) and not doubtful_values(name, value)


def is_harmless_choice(name: str, value: str) -> bool:
    """For a value that is tuned, and so must be shown."""
    if is_secret(name, value):
        return False
    if is_variable(name):
        return is_harmless_variable(name, value) or bool(_CHOICE.fullmatch(value))
    return not doubtful_values(name, value, choice=True)


def doubtful_values(name: str, value: str, choice: bool = False) -> list[str]:
    """Those in a flag's JSON, whole or given key by key, that are not known to be harmless."""
    flag, _, key = name.partition(".")
    try:
        leaves = list(_leaves(key, json.loads(value)))
    except (ValueError, RecursionError):
        leaves = [(key, value)]
    choice |= bool(_OF_THE_MODEL.fullmatch(flag))

    def is_harmless(key: str, text: str) -> bool:
        known = re.fullmatch(_NUMBER, text) or _is_known(snake_case(key), text, _KEYS)
        return not is_secret(key, text) and bool(known or (choice and _CHOICE.fullmatch(text)))

    return [text for key, text in leaves if key and not is_harmless(key, text)]


def _leaves(key: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _leaves(inner, each)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(key, each)
    elif value is not None and not isinstance(value, bool):
        yield key, str(value)


def _is_known(name: str, value: str, shapes: dict[str, str]) -> bool:
    fits = (re.fullmatch(names, name) and re.fullmatch(shape, value) for names, shape in shapes.items())
    return bool(_NEVER_SECRET.fullmatch(value)) or any(fits)
