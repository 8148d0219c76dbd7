"""The signatures of thinking blocks. Clients drop a block that has none, and this server never checks one."""

import base64
import hashlib

_CARRIES_THINKING = "autodeploy:"


def signature_of(thinking: str, *, is_omitted: bool) -> str:
    """Thinking that is not shown comes back in its signature, so that the next prompt can start as this answer did."""
    data = thinking.encode(errors="replace")
    return _CARRIES_THINKING + base64.b64encode(data).decode() if is_omitted else hashlib.sha256(data).hexdigest()


def thinking_in(signature: str) -> str:
    """Nothing, for another's signature."""
    if not signature.startswith(_CARRIES_THINKING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_THINKING), validate=True).decode()
    except ValueError:
        return ""
