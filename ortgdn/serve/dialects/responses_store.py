"""OpenAI's Responses: what is kept of one, for later requests to refer to."""

import json

from ortgdn.chat.history import Message
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.dialect import Site
from ortgdn.serve.errors import ApiError
from ortgdn.serve.store import Store

_MOST_REFERRED_BYTES = 16 * 2**20


def keep(store: Store, response: Json, history: list[Message]) -> None:
    """`history` is the conversation that ends with it."""
    for item in response["output"]:
        store.put(f"item {item['id']}", item)
    store.put(f"response {response['id']}", response)
    store.put(f"history {response['id']}", history)


def history_of(store: Store, key: str) -> list[Message]:
    return list(json.loads(_stored(store, "history", key, "previous_response_id")))


def retrieve(site: Site, key: str) -> Json:
    return dict(json.loads(_stored(site.store, "response", key)))


def delete(site: Site, key: str) -> Json:
    site.store.drop(f"history {key}")
    for item in retrieve(site, key)["output"]:
        site.store.drop(f"item {item['id']}")
    site.store.drop(f"response {key}")
    return {"id": key, "object": "response", "deleted": True}


def resolved(items: list[Json], store: Store) -> list[Json]:
    """With each reference replaced by its item."""
    whole, size = [], 0
    for item in items:
        if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
            data = _stored(store, "item", str(item.get("id")), "input")
            if (size := size + len(data)) > _MOST_REFERRED_BYTES:
                raise ApiError(
                    413, f"input refers to over {_MOST_REFERRED_BYTES} bytes", param="input"
                )
            item = json.loads(data)
        whole.append(item)
    return whole


def _stored(store: Store, kind: str, key: str, param: str | None = None) -> bytes:
    if (data := store.get(f"{kind} {key}")) is None:
        problem = f"{key:.80} was not found: it was not stored, or has made room for newer ones"
        code = "previous_response_not_found" if kind == "history" else None
        raise ApiError(
            400 if code else 404,
            f"{param}: {problem}" if param else problem,
            param=param,
            code=code,
        )
    return data
