"""The routes: checks each request and hands it to the scheduler."""

import functools
import json
import math
import re
import zlib

from fake_vllm import metrics, tokenizer
from fake_vllm.config import Config
from fake_vllm.connection import Connection, Request
from fake_vllm.core import EngineCore
from fake_vllm.faults import Faults
from fake_vllm.reply import Reply, error_body, fault_point
from fake_vllm.scheduler import Scheduler, Sequence

ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
UNTRUSTED_TEMPLATE = "Chat template is passed with request, but --trust-request-chat-template is not set."
NO_TEMPLATE = (
    "As of transformers v4.44, default chat template is no longer allowed, so you must provide a chat template if the "
    "tokenizer does not define one."
)


class Refusal(Exception):
    """Raised with an HTTP status and a message."""


class Api:
    def __init__(self, config: Config, flags: dict, faults: Faults, scheduler: Scheduler, core: EngineCore) -> None:
        self.scheduler = scheduler
        self.core = core
        self._config = config
        self._flags = flags
        self._faults = faults
        self._adapters = dict(module.split("=", 1) for module in flags["lora-modules"] or [] if "=" in module)
        self._replies: set[Reply] = set()
        self._dead = False

    def handle(self, request: Request, connection: Connection) -> None:
        accepted = [f"Bearer {key}" for key in self._flags["api-key"] or []]
        if accepted and request.path.startswith("/v1") and request.headers.get("authorization") not in accepted:
            connection.respond(401, {"error": "Unauthorized"})
            return
        try:
            self._route(request, connection)
        except Refusal as refusal:
            connection.respond(refusal.args[0], error_body(*refusal.args))

    def engine_died(self) -> None:
        self._dead = True
        for reply in list(self._replies):
            reply.fail(ENGINE_DEAD)
            self._release(reply)

    def _route(self, request: Request, connection: Connection) -> None:
        match request.method, request.path:
            case "GET", "/health":
                connection.respond(503 if self._dead else 200)
            case "GET", "/version":
                connection.respond(200, {"version": self._config.version.partition("+")[0]})
            case "GET", "/metrics":
                connection.respond(200, metrics.render(self.scheduler, self._flags))
            case "GET", "/v1/models":
                connection.respond(200, self._models())
            case "POST", "/tokenize":
                body = _read_json(request)
                tokens = self._tokenize(body, chat="messages" in body)
                context = self._flags["max-model-len"]
                connection.respond(200, {"count": len(tokens), "max_model_len": context, "tokens": tokens})
            case "POST", "/v1/chat/completions" | "/v1/completions":
                self._complete(request, connection)
            case _:
                connection.respond(404, {"detail": "Not Found"})

    def _models(self) -> dict:
        card = {"object": "model", "created": 0, "owned_by": "vllm", "root": self._flags["model"]}
        names, context = self._flags["served-model-name"], self._flags["max-model-len"]
        models = [card | {"id": name, "parent": None, "max_model_len": context} for name in names]
        adapter = card | {"parent": names[0], "max_model_len": None}
        adapters = [adapter | {"id": name, "root": path} for name, path in self._adapters.items()]
        return {"object": "list", "data": models + adapters}

    def _complete(self, request: Request, connection: Connection) -> None:
        body, chat = _read_json(request), "chat" in request.path
        in_flight = self.scheduler.in_flight + 1
        self._config.record("request", path=request.path, body=body, in_flight=in_flight)
        if self._dead:
            raise Refusal(500, ENGINE_DEAD)
        _check_streaming(body, chat)
        sequences = self._plans(body, chat)
        faults = self._faults.at_request(in_flight, json.dumps(body))
        if "ignore" in faults:
            sequences = self._plans({**body, faults["ignore"]["field"]: None}, chat)
        self._disturb_engine(faults)
        if "http_error" in faults:
            raise Refusal(
                faults["http_error"].get("status", 500), faults["http_error"].get("log", "The request failed.")
            )
        for sequence in sequences if "short" in faults else ():
            sequence.length = fault_point(faults["short"], sequence.length)

        reply = Reply(connection, sequences, body, faults, self._flags, chat=chat)

        def on_token(index: int) -> None:
            reply.on_token(index)
            if reply.done:
                self._release(reply)

        connection.on_disconnect = lambda: self._release(reply)
        self._replies.add(reply)
        for index, sequence in enumerate(sequences):
            sequence.on_token = functools.partial(on_token, index)
            self.scheduler.add_request(sequence)

    def _release(self, reply: Reply) -> None:
        self._replies.discard(reply)
        for sequence in reply.sequences:
            if sequence.generated < sequence.length:
                self.scheduler.remove(sequence)

    def _disturb_engine(self, faults: dict[str, dict]) -> None:
        if "hog" in faults:
            self.core.hog(faults["hog"])
        if "slow_prefill" in faults:
            self.scheduler.pause(faults["slow_prefill"].get("seconds", 1), prefilling=True)
        if "stall" in faults:
            self.scheduler.pause(faults["stall"].get("seconds", math.inf))
        if "crash" in faults:
            self.scheduler.pause(math.inf)
            self.core.log.error(f"EngineCore encountered a fatal error.\n{faults['crash'].get('log', '')}")
            self.core.kill()

    def _tokenize(self, body: dict, chat: bool) -> list[int]:
        if body.get("model") and body["model"] not in [*self._flags["served-model-name"], *self._adapters]:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        field = "messages" if chat else "prompt"
        if not (content := body.get(field)):
            raise Refusal(400, f"Field required: {field}")
        if chat and body.get("chat_template") and not self._flags["trust-request-chat-template"]:
            raise Refusal(400, UNTRUSTED_TEMPLATE)
        if chat and not (self._config.chat_template or self._flags["chat-template"] or body.get("chat_template")):
            raise Refusal(400, NO_TEMPLATE)
        if chat:
            return tokenizer.encode_chat(content)
        return tokenizer.encode(content) if isinstance(content, str) else content

    def _plans(self, body: dict, chat: bool) -> list[Sequence]:
        if (answers := body.get("n") or 1) > 1 and body.get("temperature") == 0 and not body.get("use_beam_search"):
            raise Refusal(400, f"n must be 1 when using greedy sampling, got {answers}.")
        return [self._plan(body, chat, index) for index in range(answers)]

    def _truncated(self, prompt: list[int], body: dict) -> list[int]:
        if (kept := body.get("truncate_prompt_tokens")) is None:
            return prompt
        if kept > (room := self._flags["max-model-len"] - (body.get("max_tokens") or 0)):
            raise Refusal(400, f"truncate_prompt_tokens={kept} cannot be greater than max_model_len = {room}.")
        return prompt[-(room if kept == -1 else kept) :]

    def _plan(self, body: dict, chat: bool, index: int) -> Sequence:
        """Decides beforehand how long the answer will be, and why it will end."""
        prompt, salt = self._truncated(self._tokenize(body, chat), body), body.get("cache_salt")
        if salt is not None and not re.fullmatch(r"[^@/\\\0]{1,128}", salt):
            raise Refusal(400, "Parameter 'cache_salt' must be 1 to 128 characters, without @ or slashes.")
        if body.get("model") in self._adapters:
            salt = f"{salt}@{body['model']}"  # An adapter has blocks of its own.
        limit = self._output_limit(body, chat, len(prompt))
        shortest, longest = self._config.answer_tokens
        natural = shortest + zlib.crc32(repr(prompt).encode(), index) % (longest - shortest + 1)
        natural = max(natural, (body.get("min_tokens") or 0) + 1)
        if body.get("ignore_eos") or natural > limit:
            return Sequence(prompt, salt, limit, "length")
        return Sequence(prompt, salt, natural, "stop")

    def _output_limit(self, body: dict, chat: bool, prompt_tokens: int) -> int:
        context = self._flags["max-model-len"]
        if chat:
            candidates = [body.get("max_completion_tokens"), body.get("max_tokens"), context]
        else:
            candidates = [body.get("max_tokens", 16), context]
        asked = next(value for value in candidates if value is not None)
        if asked > context:
            raise Refusal(400, f"max_tokens={asked} cannot be greater than max_model_len={context}.")
        if prompt_tokens > context:
            raise Refusal(
                400,
                f"This model's maximum context length is {context} tokens. "
                f"However, your prompt contains at least {context + 1} input tokens.",
            )
        limit = min(asked, context - prompt_tokens)
        if limit < 1:
            raise Refusal(400, f"max_tokens must be at least 1, got {limit}.")
        if (body.get("min_tokens") or 0) > limit:
            raise Refusal(400, f"min_tokens must be less than or equal to max_tokens={limit}.")
        return limit


def _check_streaming(body: dict, chat: bool) -> None:
    if body.get("stream") and body.get("prompt_logprobs"):
        raise Refusal(400, "`prompt_logprobs` are not available when `stream=True`.")
    if body.get("stream") and body.get("use_beam_search") and not chat:
        raise Refusal(400, "Streaming is not currently supported with beam search")
    if body.get("stream_options") and not body.get("stream"):
        raise Refusal(400, "Stream options can only be defined when `stream=True`.")


def _read_json(request: Request) -> dict:
    try:
        body = json.loads(request.body)
    except ValueError:
        raise Refusal(400, "JSON decode error") from None
    if not isinstance(body, dict):
        raise Refusal(400, "Input should be a valid dictionary")
    return body
