"""Opening a saved policy. Each of its classes declares its own keys, with `saved_as`."""

from __future__ import annotations

from typing import Any

from causalrl.model.specification import Specification
from causalrl.storage.fields import Content, restore, schema_from_dict


def policy_from_dict(saved: Content, spec: Specification | None) -> Any:
    """The policy in a file, as one of the classes that `api.policies.SavedPolicy` lists.

    `spec` is the user's model, if the fair state needs its mechanisms.
    """
    return restore(object, saved, spec=spec, schema=schema_from_dict(saved["schema"]))
