import time


def wait_until(condition, seconds=60, *, what=None):
    """Return the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__ if hasattr(condition, "__code__") else None
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
            raise AssertionError(f"Still waiting after {seconds} s for {what or where}")
        time.sleep(0.02)
    return value
