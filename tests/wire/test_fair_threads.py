import contextvars
import threading

import pytest

from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import TENANT, FairThreads


def submit(threads, tenant, *work):
    def as_tenant():
        TENANT.set(tenant)
        return threads.submit(*work)

    return contextvars.copy_context().run(as_tenant)


def test_one_tenants_backlog_holds_up_no_other_and_is_bounded():
    threads, began, go = FairThreads("test", 1, max_waiting=50), threading.Event(), threading.Event()
    first = submit(threads, "noisy", lambda: began.set() or go.wait(60))
    began.wait(60)
    backlog = [submit(threads, "noisy", divmod, 1, number) for number in range(50)]
    with pytest.raises(ApiError, check=lambda refusal: refusal.status == 429):
        submit(threads, "noisy", print)
    assert submit(threads, "quiet", abs, -1).result(60) == 1 and not any(each.done() for each in backlog)
    assert backlog[1].cancel()
    threads.shutdown(wait=False)
    go.set()
    assert first.result(60) and backlog[-1].result(60) == (0, 1)
    assert isinstance(backlog[0].exception(), ZeroDivisionError)
