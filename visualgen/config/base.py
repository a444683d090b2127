"""What all sections share. Types follow JSON Schema: 2.0 is an integer, while "2" and true are not."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict

TAGS = ("algorithm", "cache_backend")  # the keys that say which kind of section this is


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Bool = Annotated[bool, Strict()]
Int = Annotated[int, Strict(), BeforeValidator(_whole)]
Count = Annotated[Int, Field(ge=0)]
Size = Annotated[Int, Field(ge=1)]
Number = Annotated[float, Strict(), Field(allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, le=1)]


class Section(BaseModel):
    # Deferred, as `visualgen check` should not wait for validators that it may never use.
    model_config = ConfigDict(extra="forbid", validate_assignment=True, use_attribute_docstrings=True, defer_build=True)

    def model_post_init(self, context: Any) -> None:
        # A dump of the keys that were set must still say which kind of section this is.
        self.model_fields_set.update(tag for tag in TAGS if tag in type(self).model_fields)
