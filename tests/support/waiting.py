import time


def until(condition, deadline_s=60.0, period_s=0.05):
    """The condition's first true value. The deadline only keeps a broken test from hanging."""
    end_s = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < end_s, "the condition never came true"
        time.sleep(period_s)
    return value
