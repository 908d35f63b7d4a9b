"""One life of the server: start-up, serving and shutdown."""

import asyncio
import os
import resource
import signal
import socket
import sys
import time

from fake_vllm import settings
from fake_vllm.api import Api
from fake_vllm.config import Config
from fake_vllm.connection import Connection
from fake_vllm.core import EngineCore
from fake_vllm.custom import make_scheduler
from fake_vllm.faults import Faults
from fake_vllm.log import Log

BACKLOG = 8192
DEAD_ENGINE_S = 0.3  # How long /health answers 503 before the server stops; up to 5 s in vLLM.


def launch(config: Config, flags: dict, given: dict) -> int:
    faults = Faults(config.faults, flags)
    fired = faults.at_startup()
    log = Log("APIServer", os.getpid())
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "ignore_sigterm" in fired else signal.SIG_DFL)

    secrets = set() if "leak_key" in fired else given.keys() & {"api_key", "hf_token"}
    log.info(f"version {config.version}")
    log.info(f"non-default args: {given | dict.fromkeys(secrets, '***')}")
    listener = _bind(flags["host"], flags["port"])
    log.info(f"Using max model len {flags['max-model-len']}")
    if problem := settings.problem(flags, config):
        log.error(f"ValueError: {problem}")
        return 1
    if flags["enable-chunked-prefill"] and not config.on_cpu:
        log.info(f"Chunked prefill is enabled with max_num_batched_tokens={flags['max-num-batched-tokens']}.")

    core = EngineCore(listener, escape="escape" in fired)
    config.record("child", pid=core.pid, parent=os.getpid())
    try:
        if not _start_engine(core, config, flags, fired):
            log.error("RuntimeError: Engine core initialization failed. See root cause above.")
            return fired.get("exit", {}).get("code", 1)
        log.info(f"Starting vLLM server on http://127.0.0.1:{listener.getsockname()[1]}")
        api = Api(config, flags, faults, make_scheduler(config, flags, fired), core)
        asyncio.run(_serve(api, listener, obey_sigterm="ignore_sigterm" not in fired))
        log.info("[shutdown] API server: shutdown triggered")
        return 0
    finally:
        if not core.escaped:
            core.kill()


def _bind(host: str | None, port: int) -> socket.socket:
    """Takes the port before loading, as vLLM does; connections are refused until the server is ready."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65535), most_files))
    # asyncio sets TCP_NODELAY only where the protocol is named.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # In a real container, a published port reaches only a server that listens on every address.
    listener.bind(((host or "0.0.0.0") if os.environ.get("FAKE_VLLM_IN_CONTAINER") else "127.0.0.1", port))
    return listener


def _start_engine(core: EngineCore, config: Config, flags: dict, fired: dict[str, dict]) -> bool:
    core.log.info(f"Initializing a V1 LLM engine (v{config.version}) with config: model={flags['model']!r}")
    core.log.info(f"Starting to load model {flags['model']}...")
    if "hog" in fired:
        core.hog(fired["hog"])
        if not core.wait():
            return False
    time.sleep(config.startup_s)
    if "exit" in fired:
        core.log.error(fired["exit"].get("log", "EngineCore failed to start."))
        return False
    if "hang" in fired:
        return core.wait()

    capacity, context = settings.kv_capacity(flags, config), flags["max-model-len"]
    core.log.info(f"Loading weights took {config.startup_s:.2f} seconds")
    if not config.on_cpu:
        core.log.info(f"Model loading took 0.25 GiB memory and {config.startup_s:.6f} seconds")
        if not flags["kv-cache-memory-bytes"]:
            core.log.info(f"Available KV cache memory: {settings.kv_gib(capacity)} GiB")
    core.log.info(
        f"{'CPU' if config.on_cpu else 'GPU'} KV cache size: {capacity:,} tokens, "
        f"Maximum concurrency for {context:,} tokens per request: {capacity / context:.2f}x"
    )
    core.log.info("init engine (profile, create kv cache, warmup model) took 0.01 s")
    return True


async def _serve(api: Api, listener: socket.socket, *, obey_sigterm: bool) -> None:
    loop = asyncio.get_running_loop()
    stepping = asyncio.create_task(api.scheduler.run())

    def watch_core() -> None:
        if not api.core.wait():
            loop.remove_reader(api.core.channel)
            api.engine_died()
            loop.call_later(DEAD_ENGINE_S, stepping.cancel)

    loop.add_reader(api.core.channel, watch_core)
    loop.add_signal_handler(signal.SIGINT, stepping.cancel)
    if obey_sigterm:
        loop.add_signal_handler(signal.SIGTERM, stepping.cancel)
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    server = await loop.create_server(lambda: Connection(api.handle), sock=listener, backlog=BACKLOG)
    try:
        await stepping
    except asyncio.CancelledError:
        server.close()
