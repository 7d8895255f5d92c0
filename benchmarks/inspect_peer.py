"""Inspect's adaptive mode as a client of the `throttling` suite. It needs `pip install inspect-ai`."""

import asyncio
import os
import time
from urllib.parse import urlsplit

TIME_LIMIT = 90  # in seconds; Inspect retries without limit, so it may never finish


def inspect_adaptive(base: str, count: int, timeout: float) -> dict[str, float]:
    """Inspect is given all the calls at once, because it chooses its own concurrency."""
    os.environ.pop("INSPECT_TELEMETRY", None)  # it has no telemetry unless this is set
    return asyncio.run(_generate(base, count, timeout))


async def _generate(base: str, count: int, timeout: float) -> dict[str, float]:
    from inspect_ai.model import GenerateConfig, get_model

    # Inspect remembers a limit for each model name, so each server gets a name of its own.
    async with get_model(
        f"openai-api/loopback/port-{urlsplit(base).port}",
        base_url=base,
        api_key="made-up",
        config=GenerateConfig(adaptive_connections=True),
        client_timeout=timeout,
        memoize=False,
    ) as model:
        began = time.monotonic()
        calls = [asyncio.create_task(model.generate("hello")) for _ in range(count)]
        done, unfinished = await asyncio.wait(calls, timeout=TIME_LIMIT)
        seconds = time.monotonic() - began
        for call in unfinished:
            call.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
    lost = sum(call.exception() is not None for call in done)
    return {"lost": lost, "seconds": seconds, "unfinished": len(unfinished)}
