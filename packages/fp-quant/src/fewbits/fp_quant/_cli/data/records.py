"""Finds the text or chat in a record of a data set, and renders chats as a model reads them."""

from __future__ import annotations

import json
import warnings
from typing import Any, NamedTuple

_CHATS = "messages", "conversations", "conversation"
_COLUMNS = "text", *_CHATS
# ShareGPT's names.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"}
_TEXT_PARTS = "text", "input_text", "output_text"


class Chat(NamedTuple):
    """Each message's content is a string. ``place`` is where it was read, for errors."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: str


Record = str | Chat


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _checked(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{place} holds half of a surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _part(part: object, place: str) -> str:
    match part:
        case str(text):
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            warnings.warn(f"The chats' parts of type {kind!r} are left out.", stacklevel=1)
            return ""
    raise ValueError(f"{place} has the content {part!r:.80}, which is no string or typed part")


def _message(value: Any, place: str) -> dict[str, Any]:
    if not is_message(value):
        raise ValueError(f'{place} has the message {value!r:.80}, which has no "role"')
    # Parquet gives every message every key, with None for those that it lacked.
    message = {_KEYS.get(key, key): each for key, each in value.items() if each is not None}
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f"{place} has a message whose role is {role!r:.80}")
    if not {"content", "tool_calls"} & {_KEYS.get(key, key) for key in value}:
        raise ValueError(f'{place} has a message with the keys {[*value]!r:.80}, and no "content"')
    role, content = role.strip().lower(), message.get("content", [])
    parts = content if isinstance(content, list) else [content]
    text = _checked("".join(_part(part, place) for part in parts), place)
    return message | {"role": _ROLES.get(role, role), "content": text}


def _unquoted(cell: object) -> object:
    """Tables often hold a list of messages or tools as JSON in a string."""
    try:
        items = json.loads(cell) if isinstance(cell, str) else None
    except (ValueError, RecursionError):
        return cell
    is_list = isinstance(items, list) and items and all(isinstance(it, dict) for it in items)
    return items if is_list else cell


def record_of(value: object, place: str, columns: list[str]) -> Record:
    """Several ``columns`` are joined. Without any, the first of the usual ones is taken."""
    cells, tools = [value], None
    if isinstance(value, dict):
        usual = sorted(filter(value.__contains__, _COLUMNS), key=lambda name: value[name] is None)
        if not ((columns or usual) and value.keys() >= set(columns)):
            wanted = " and ".join(map(repr, columns)) or 'a string "text" or a list "messages"'
            raise ValueError(
                f"{place} must have {wanted}, but has the keys {[*value]!r:.200}. To choose the "
                "column, add :column=NAME to the name, or :column=FIRST,SECOND to join several"
            )
        names = [name for name in columns or usual[:1] if value[name] is not None]
        cells = [_unquoted(value[name]) if name in _CHATS else value[name] for name in names]
        tools = _unquoted(value.get("tools"))
    if all(isinstance(cell, str) for cell in cells):
        return _checked("\n".join(str(cell) for cell in cells if cell), place)
    if not all(isinstance(cell, list) for cell in cells):
        raise ValueError(f"{place} must be a string or a list of messages, not {value!r:.80}")
    messages = [_message(message, place) for cell in cells for message in cell]  # type: ignore[attr-defined]
    return Chat(messages, tools if isinstance(tools, list) else None, place) if messages else ""


def _typed(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def rendered(chat: Chat, tokenizer: Any) -> str:
    """With the template's own special tokens."""
    if not tokenizer.chat_template:
        warnings.warn("The model has no chat template, so chats are plain text.", stacklevel=1)
        return "".join(f"{message['content']}\n\n" for message in chat.messages)
    asked = (each["content"].strip() for each in reversed(chat.messages) if each["role"] == "user")
    question, problems = next(asked, ""), []
    # Some multimodal models' templates take only typed parts, and drop a string without a word.
    for messages in chat.messages, list(map(_typed, chat.messages)):
        try:
            text: str = tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False)
        except Exception as error:  # a template may raise anything
            problems.append(f"{type(error).__name__}: {error}")
            continue
        if question in text:
            return text
        problems.append("it leaves out the user's text")
    raise ValueError(f"The model's chat template cannot render {chat.place}: {problems[0]}")
