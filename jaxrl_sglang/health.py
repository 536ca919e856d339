"""Keeps SGLang's /health from failing, or doing harm, while a trainer has the server's weights.

/health generates a token. During a load that times out, and the server marks itself unhealthy. With the memory
released, it would run on weights that are not there. jaxrl never calls it, but Kubernetes and routers do.
"""

from collections.abc import Awaitable, Callable

_Method = Callable[..., Awaitable[object]]

_loads = 0  # under way
_released = False


def can_generate() -> bool:
    return not _loads and not _released


async def around_load(original: _Method, *args: object, **kwargs: object) -> object:
    global _loads
    _loads += 1
    try:
        return await original(*args, **kwargs)
    finally:
        _loads -= 1


async def around_release(original: _Method, *args: object, **kwargs: object) -> object:
    global _released
    _released = True
    return await original(*args, **kwargs)


async def around_resume(original: _Method, *args: object, **kwargs: object) -> object:
    global _released
    result = await original(*args, **kwargs)
    _released = False
    return result
