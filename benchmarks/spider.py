"""The mixed job on Scrapy, whose reactor needs a process of its own. Its start-up is not timed."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import scrapy
from scrapy.crawler import CrawlerProcess

from . import mixed

took: dict[str, float] = {}


class Spider(scrapy.Spider):
    name = "mixed"

    def get(self, url: str, priority: int, since: float) -> scrapy.Request:
        def note(_: Any) -> None:
            took[url] = time.monotonic() - since

        return scrapy.Request(url, note, errback=note, priority=priority)

    async def start(self) -> AsyncIterator[scrapy.Request]:
        urls, urgent = json.load(sys.stdin)
        began = time.monotonic()
        for url in dict.fromkeys(urls):
            self.crawler.engine.crawl(self.get(url, 0, began))
        for n, url in enumerate(urgent):
            await asyncio.sleep(began + mixed.URGENT_FROM + n * mixed.URGENT_EVERY - time.monotonic())
            yield self.get(url, 10, time.monotonic())


if __name__ == "__main__":
    process = CrawlerProcess(
        {
            "LOG_LEVEL": "CRITICAL",
            "TELNETCONSOLE_ENABLED": False,
            "CONCURRENT_REQUESTS": mixed.WORKERS,
            "DOWNLOAD_TIMEOUT": mixed.MAX_TIME,
            "RETRY_TIMES": 3,
            "DOWNLOAD_SLOTS": {"127.0.0.1": {"delay": 1 / mixed.RATE, "randomize_delay": False}},
        }
    )
    process.crawl(Spider)
    process.start()
    json.dump(took, sys.stdout)
