"""Random arrivals at a running server, for the tests and the benchmark of `watch`."""

import asyncio
import contextlib
import random
import threading
from dataclasses import dataclass

import aiohttp

SHARED = list(range(1000, 6000))


@dataclass(frozen=True)
class Flow:
    per_second: float
    prompt: int = 100
    answer: int = 40
    shared: int = 0
    """Tokens with which its prompts all begin."""
    models: tuple = (None,)
    acceptance: float = 0.8
    server: int = 0

    def body(self, chance):
        own = max(1, round((self.prompt - self.shared) * chance.uniform(0.7, 1.3)))
        return {
            "model": chance.choice(self.models),
            "prompt": SHARED[: self.shared] + chance.choices(range(1000, 40_000), k=own),
            "max_tokens": max(1, round(self.answer * chance.lognormvariate(-0.08, 0.4))),
            "ignore_eos": True,
            "vllm_xargs": {"acceptance": self.acceptance},
        }


@contextlib.contextmanager
def flowing(urls, flows, seed=0):
    """What is unanswered at the end is cut off."""
    is_over, refusals = threading.Event(), []

    async def post(session, url, body):
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post(f"{url}/completions", json=body) as response:
                refusals.extend([await response.text()] * (response.status != 200))

    async def arrive(session, group, flow, chance):
        while flow.per_second:
            await asyncio.sleep(chance.expovariate(flow.per_second))
            group.create_task(post(session, urls[flow.server], flow.body(chance)))

    async def run():
        with contextlib.suppress(ExceptionGroup):
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
                asyncio.TaskGroup() as group,
            ):
                for at, flow in enumerate(flows):
                    group.create_task(arrive(session, group, flow, random.Random(f"{seed} {at}")))
                await asyncio.to_thread(is_over.wait)
                raise TimeoutError

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    assert not refusals, refusals[0]
