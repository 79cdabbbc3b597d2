"""Steps the model on a thread of its own, and wakes each request when it has news."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable

from plait._runtime.engine import Batch, Engine
from plait._runtime.generation import Generation
from plait._server.errors import ApiError


class Job:
    """One HTTP request's generations. Its methods are for the event loop's thread."""

    def __init__(self, stepper: "Stepper", generations: list[Generation]) -> None:
        self.generations = generations
        self.batch = Batch(stepper.engine)
        self.has_news = asyncio.Event()
        self._stepper = stepper
        self._failure: ApiError | None = None

    async def updates(self) -> AsyncIterator[None]:
        """Yields whenever the generations have advanced."""
        while self.batch.is_open:
            await self.has_news.wait()
            self.has_news.clear()
            try:
                self.batch.take_events()
            except FloatingPointError as error:
                self.close(ApiError(500, str(error)))
            if self._failure is None:
                yield
        if self._failure is not None:
            raise self._failure

    def close(self, failure: ApiError) -> None:
        """Cancels whatever is unfinished."""
        if self.batch.is_open:
            self._failure = failure
            self.batch.cancel()
            self._stepper.has_work.set()  # a step frees the pages
        self._stepper.jobs.discard(self)
        self.has_news.set()


class Stepper:
    def __init__(self, engine: Engine, most_queued: int, on_failure: Callable[[], None]) -> None:
        self.engine, self._most_queued, self._on_failure = engine, most_queued, on_failure
        self.jobs: set[Job] = set()
        self.has_work = threading.Event()
        self.refusal: ApiError | None = None  # once it takes no more requests
        self.failure: Exception | None = None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_ending = False
        self._thread = threading.Thread(target=self._step, name="plait steps")
        self._thread.start()

    def stop(self) -> None:
        self._is_ending = True
        self.has_work.set()
        self._thread.join()

    def require_room(self, count: int) -> None:
        if self.refusal is not None:
            raise self.refusal
        if sum(len(job.batch) for job in self.jobs) + count > self._most_queued:
            raise ApiError(
                429,
                f"the queue is full: its limit is {self._most_queued} sequences",
                code="rate_limit_exceeded",
            )

    def submit(self, generations: list[Generation]) -> Job:
        self.require_room(len(generations))
        job = Job(self, generations)
        try:
            for generation in generations:
                job.batch.start(generation)
        except BaseException:
            job.batch.cancel()
            raise
        finally:
            self.has_work.set()
        self.jobs.add(job)
        return job

    def refuse_all(self, refusal: ApiError) -> None:
        self.refusal = refusal
        for job in list(self.jobs):
            job.close(refusal)

    def _step(self) -> None:
        backend = self.engine.backend
        try:
            while self.has_work.wait() and not self._is_ending:
                self.has_work.clear()
                backend.step()
                self._loop.call_soon_threadsafe(self._wake)
                if (info := backend.describe())["running"] or info["waiting"] or self._is_ending:
                    self.has_work.set()
        except Exception as error:
            self.failure = error
            self._loop.call_soon_threadsafe(
                self.refuse_all, ApiError(500, f"the model has failed: {error}")
            )
            self._on_failure()

    def _wake(self) -> None:
        for job in self.jobs:
            if job.batch.inbox:
                job.has_news.set()
