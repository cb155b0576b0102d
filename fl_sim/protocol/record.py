"""The base of all the plain data that is sent or stored."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """A frozen pydantic model. A field's alias is its key in stored files and in messages."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        validate_by_name=True,
        serialize_by_alias=True,
    )


def stored_as(key: str, **options: Any) -> Any:
    """Declare a field whose key in files and messages differs from its name in the code."""
    return Field(validation_alias=key, serialization_alias=key, **options)
