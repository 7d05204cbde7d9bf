"""Why each other multimodal type in transformers is refused. tests/models/ keeps it whole."""

UNSERVED: dict[str, str] = {}
